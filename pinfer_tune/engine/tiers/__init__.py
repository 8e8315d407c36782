"""A whole token on an accelerator, with the experts in its memory, in the host's, and on disk."""
