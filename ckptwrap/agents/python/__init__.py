"""The agent in a job's own Python. docs/python-agent.md describes its method."""
