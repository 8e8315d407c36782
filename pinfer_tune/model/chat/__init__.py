"""From a conversation to token ids: the model's chat template, its sandbox, and control tokens."""
