"""Measurements of the device and the engine, and comparisons between them."""
