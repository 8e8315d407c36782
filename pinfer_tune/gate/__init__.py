"""The regression gate: is a candidate worse than a baseline? Start reading at comparing.py."""
