"""Python scripts, saved from within by ckptwrap.agents.python."""
