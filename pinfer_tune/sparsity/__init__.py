"""Calibrates lossy selectors, and spends a quality budget on the layers."""
