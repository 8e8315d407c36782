"""The mixers: what a layer does across positions."""
