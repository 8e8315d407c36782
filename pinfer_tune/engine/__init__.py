"""Runs a stored model: the one engine behind trials, `bench` and `generate`."""
