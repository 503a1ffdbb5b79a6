"""A checkpoint wrapper for batch jobs."""

__version__ = "0.1.0"
