"""Graph weights, assembled from the one stored copy of the network's own.

The export's rewrites only cut, join, pad and add kernels. Storing how, instead of the outcome, lets both
graphs and fine-tuning share one FP16 copy, and keeps the FP32 graph's sums exact.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Piece(NamedTuple):
    """The block of `size` at `start` in a stored tensor, added at `target`."""

    source: str
    start: tuple[int, ...]
    target: tuple[int, ...]
    size: tuple[int, ...]


@dataclass(frozen=True)
class Assembly:
    """Zeros of `shape` plus the pieces; then, if `transposed`, with the first two axes swapped."""

    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    transposed: bool = False

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Assembly":
        return cls(tuple(fields["shape"]), tuple(Piece(*piece) for piece in fields["pieces"]), fields["transposed"])

    def build(self, stored: Mapping[str, np.ndarray]) -> np.ndarray:
        weight = np.zeros(self.shape, np.float32)
        for source, start, target, size in self.pieces:
            weight[_block(target, size)] += stored[source][_block(start, size)]
        return weight.swapaxes(0, 1) if self.transposed else weight


def _block(start: tuple[int, ...], size: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(first, first + count) for first, count in zip(start, size, strict=True))
