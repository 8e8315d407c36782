"""Another program, driven as a command, as the target of a search."""
