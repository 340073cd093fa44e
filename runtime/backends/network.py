"""All that a backend knows of a model. A model with several graphs opens a backend for each."""

import math
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from runtime.errors import BackendError
from runtime.model.file import Precision, Ranges
from runtime.model.spec import ModelSpec

if TYPE_CHECKING:
    import onnx

Shape = tuple[int, ...]
SAMPLED_VALUES = 2**16
# A body's usual width, for which the engine of a model that resamples is tuned.
USUAL_VIEW_MM = 384


class Network(Protocol):
    """One graph, from float32 [1, channels, depth, height, width] to float32 with five axes."""

    @property
    def sha256(self) -> str:
        """Names the graph and its weights in the cache."""

    @property
    def int8(self) -> Ranges:
        """The ranges of the tensors that a CPU may quantise, if any."""

    @property
    def elements_per_pixel(self) -> float:
        """The size of the largest tensor, over the pixels of the input's plane."""

    def graph(self, precision: Precision) -> "onnx.ModelProto":
        """A fresh, self-contained copy, with one input and one output."""

    def reference(self) -> tuple[np.ndarray, np.ndarray]:
        """An input as a lane takes it, and the right output: whole, or as `sampled` gives it."""


@runtime_checkable
class SlabNetwork(Network, Protocol):
    """A network whose input has free axes. The spec says which sizes they take."""

    @property
    def spec(self) -> ModelSpec: ...


def sample_places(size: int) -> np.ndarray:
    """From all over an output that is too large to store. The step is a prime, so it follows no axis."""
    return np.arange(min(SAMPLED_VALUES, size), dtype=np.int64) * 1_000_003 % size


def sampled(output: np.ndarray) -> np.ndarray:
    return output.ravel()[sample_places(math.prod(output.shape))]


def as_batch(shape: Shape) -> Shape:
    """The graph's five axes, for the three or four that a lane is given."""
    return (1,) * (5 - len(shape)) + tuple(shape)


def input_shapes(network: Network, graph: "onnx.ModelProto", max_plane: int) -> list[Shape]:
    """The smallest, usual and largest input that the graph will be given."""
    declared = tuple(axis.dim_value for axis in graph.graph.input[0].type.tensor_type.shape.dim)
    if all(declared):
        return [declared] * 3
    if not isinstance(network, SlabNetwork):
        raise BackendError("the graph's input has a free axis, and nothing says how long it gets")
    spec, plan = network.spec, network.spec.slabs
    usual = spec.plane_size or (round(USUAL_VIEW_MM / spec.spacing[0]) if spec.spacing[0] else max_plane)
    usual = min(usual + -usual % plan.plane_multiple, max_plane)
    largest = max(usual, *network.reference()[0].shape[-2:]) if spec.plane_size else max_plane
    shortest = 2 * plan.margin + 1 if plan.any_depth else plan.depth
    sizes = ((shortest, plan.plane_multiple), (plan.depth, usual), (plan.depth, largest))
    return [(1, declared[1], depth, side, side) for depth, side in sizes]
