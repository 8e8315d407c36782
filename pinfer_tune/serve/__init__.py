"""The HTTP server. Only `pinfer-tune serve` imports all of it, since it needs an extra.

A route's protocol turns a body into a `Request`, which becomes a `Plan`, and then a `Job` for each
choice. The scheduler runs jobs together, and the protocol's `Reply` words their updates.
"""
