"""From a model or a tuned config, and the user's options, to an engine that fits its budget."""
