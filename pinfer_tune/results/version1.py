"""The quality budget of a runtime's config, where version 1 of tuned.json left it out."""

_VERSION_1_MAX_KL = 0.01


def kl_budget(max_kl: float | None) -> float:
    """The budget that a plugin's config was tuned with. Version 1 stored null for its default."""
    return _VERSION_1_MAX_KL if max_kl is None else max_kl
