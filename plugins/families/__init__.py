"""The built-in model families, one to a file."""
