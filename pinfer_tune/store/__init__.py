"""Where a model's bytes lie on disk: the layout, the packer, checksums and repair."""
