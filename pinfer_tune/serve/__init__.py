"""An OpenAI-compatible server. Only `pinfer-tune serve` imports it, since it needs an extra."""
