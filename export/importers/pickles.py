"""Reading other tools' pickles without running what they name."""

import io
import pickle
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from runtime.errors import ModelError

_NUMBERS = ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")
# How NumPy 1 and 2 pickle their numbers and arrays, which training logs are full of.
NUMPY_NAMES: dict[str, Any] = {"numpy.dtype": np.dtype, "numpy.ndarray": np.ndarray} | {
    f"numpy.{core}.multiarray.{name}": example.__reduce__()[0]
    for core in ("core", "_core")
    for name, example in (("scalar", np.float32(0)), ("_reconstruct", np.zeros(0)))
}


def load_checkpoint(content: bytes, name: str) -> Any:
    """Tensors, numbers, text and containers of them."""
    allowed: list[Any] = [(value, name) for name, value in NUMPY_NAMES.items()]
    allowed += [type(np.dtype(code)) for code in _NUMBERS]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # Unpickling damaged bytes can raise anything.
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise ModelError(f"{name} holds {named[1]}, which could run code, so it is refused") from error
        raise ModelError(f"{name} is damaged, or is no PyTorch checkpoint of plain weights") from error


def load_plain(content: bytes, name: str, stand_ins: Mapping[str, object]) -> Any:
    """A pickle of plain values, with `stand_ins` for the functions that it may name."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, member: str) -> Any:
            if (full := f"{module}.{member}") in NUMPY_NAMES and member in ("dtype", "scalar"):
                return NUMPY_NAMES[full]
            if member not in stand_ins:
                raise ModelError(f"{name} uses {full}, which cannot be imported")
            return stand_ins[member]

    try:
        return Unpickler(io.BytesIO(content)).load()
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{name} is damaged: {error}") from error
