"""From a model and a budget to a tuned config."""
