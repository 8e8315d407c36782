"""What a search can tune: our own engine, or another program."""
