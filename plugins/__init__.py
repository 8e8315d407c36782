"""The built-in plugins other than backends."""
