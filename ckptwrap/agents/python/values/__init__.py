"""How to pickle, exactly, the values of the language and of its standard library."""
