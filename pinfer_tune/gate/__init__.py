"""Says whether a candidate is worse than a baseline, at a known rate of error."""
