"""Predicts a config's speed on this device. Only real measurements decide."""
