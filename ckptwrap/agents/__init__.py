"""What runs inside a job. It needs only the standard library of Python 3.9."""
