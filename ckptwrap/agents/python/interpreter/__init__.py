"""Reads and writes what CPython keeps to itself. Only this package knows its layouts."""
