"""One network of an imported model: a fold of one of its parts."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from runtime.model.archive import blamed_on
from runtime.model.patches import Part
from runtime.model.spec import ModelSpec

if TYPE_CHECKING:
    import onnx

INPUT, OUTPUT = "slab", "logits"
Precision = Literal["fp32", "fp16"]
Ranges = dict[str, tuple[float, float]]


def member_names(number: int, has_head: bool) -> dict[str, str]:
    kinds = {"graph": "onnx", "probe": "npy", "reference": "npy"} | ({"head": "npy"} if has_head else {})
    return {kind: f"{kind}-{number}.{ending}" for kind, ending in kinds.items()}


def tiled(tile: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """A probe is stored as a small block, which is mirrored outwards to fill a patch."""
    block = tile[tuple(map(slice, shape))].astype(np.float32)
    return np.pad(block, [(0, size - held) for size, held in zip(shape, block.shape, strict=True)], "symmetric")


@dataclass(frozen=True, eq=False, repr=False)
class ImportedNetwork:
    """Its graph takes float32 [1, channels, *window.size], and returns [1, *window.size, part.outputs].

    Channels come last because that is how processors compute them, and how blending reads them.
    """

    spec: ModelSpec
    number: int
    sha256: str
    members: Mapping[str, bytes]
    int8: Ranges = field(default_factory=dict)
    # Its patches are never tiled, so nothing is sized by this.
    elements_per_pixel: float = 1.0

    @property
    def part(self) -> Part:
        assert self.spec.patches
        return self.spec.patches.parts[self.spec.patches.owners[self.number]]

    @property
    def input_shape(self) -> tuple[int, ...]:
        return len(self.spec.inputs), *self.part.window.size

    def graph(self, precision: Precision) -> "onnx.ModelProto":
        from runtime.model.patch_graph import checked, to_half

        ends = {INPUT: self.input_shape, OUTPUT: (*self.part.window.size, self.part.outputs)}
        with blamed_on(self.spec.name):
            graph = checked(self._member("graph"), ends)
            return to_half(graph) if precision == "fp16" else graph

    def reference(self) -> tuple[np.ndarray, np.ndarray]:
        """A patch, and a sample of what the source network gave for it."""
        with blamed_on(self.spec.name):
            return tiled(self._array("probe"), self.input_shape), self._array("reference")

    def head(self) -> np.ndarray | None:
        """Where the graph returns features: each class's weights for them, and then its bias."""
        if not self.part.features:
            return None
        with blamed_on(self.spec.name):
            head = self._array("head")
            if head.shape != (len(self.part.values), self.part.features + 1):
                raise ValueError("its head does not fit its network")
            return head

    def _member(self, kind: str) -> bytes:
        return self.members[member_names(self.number, has_head=True)[kind]]

    def _array(self, kind: str) -> np.ndarray:
        return np.ascontiguousarray(np.load(io.BytesIO(self._member(kind))), np.float32)
