"""Ways to damage a store, and to take its model away."""

import os


def flip(path, offset):
    with path.open("r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 0x40]), offset)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def hide(model):
    (model / "model.safetensors").rename(model / "hidden")
