"""Getting programs, their libraries and ckptwrap itself to a bare node."""
