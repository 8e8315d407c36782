"""Finds the best config of any target, on a noisy machine, and proves it."""
