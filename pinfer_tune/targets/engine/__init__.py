"""Our own engine as the target of a search."""
