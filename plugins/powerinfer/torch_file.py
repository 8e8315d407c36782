"""Writes what `torch.save` would for one vector, without torch."""

import io
import pickle
import struct
import zipfile

import numpy as np
from numpy.typing import NDArray


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def _number(number: int) -> bytes:
    return pickle.BININT + struct.pack("<i", number)


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _description(length: int) -> bytes:
    """Written opcode by opcode, since a Pickler would have to import torch to name it."""
    kind, size = _named("torch", "LongStorage"), _number(length)
    storage = _tuple(_text("storage"), kind, _text("0"), _text("cpu"), size) + pickle.BINPERSID
    offset, shape, strides = _number(0), _tuple(size), _tuple(_number(1))
    hooks = _named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, offset, shape, strides, pickle.NEWFALSE, hooks)
    call = _named("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
    return pickle.PROTO + b"\2" + call + pickle.STOP


def saved_vector(values: NDArray[np.int64]) -> bytes:
    members = {
        "data.pkl": _description(len(values)),
        "byteorder": b"little",
        "data/0": values.astype("<i8").tobytes(),
        "version": b"3\n",
    }
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)  # undated, to be repeatable
    return file.getvalue()
