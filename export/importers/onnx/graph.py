"""Any ONNX network as a graph of one fixed shape, from [1, channels, *patch] to [1, classes, *patch]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from export.importers.assemble import Converted
from export.importers.onnx.folding import Folder, needed, opset_of
from runtime.errors import ModelError
from runtime.model.patch_graph import Shape

OPSET = 17
PATCH = "slabseg_patch"
_MOVES = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Concat", "Gather", "Split", "Resize")


@dataclass(frozen=True)
class Layout:
    """How a network holds a patch of this `size`. A 2D network lacks the `flat` axis, along which the size is 1."""

    channels: int
    size: tuple[int, ...]
    flat: int | None = None
    channels_last: bool = False

    @property
    def extent(self) -> tuple[int, ...]:
        return tuple(count for axis, count in enumerate(self.size) if axis != self.flat)

    def shape(self, channels: int) -> Shape:
        return (1, *self.extent, channels) if self.channels_last else (1, channels, *self.extent)

    def to_network(self, patch: np.ndarray) -> np.ndarray:
        moved = np.moveaxis(patch, 1, 4) if self.channels_last else patch
        return np.ascontiguousarray(moved).reshape(self.shape(self.channels))

    def from_network(self, scores: np.ndarray) -> np.ndarray:
        return (np.moveaxis(scores, -1, 1) if self.channels_last else scores).reshape(1, -1, *self.size)


class FixedGraph:
    """The model's first output, for one `layout`. Its `activation` is the softmax or sigmoid it ends in, if any."""

    def __init__(self, model: onnx.ModelProto, layout: Layout) -> None:
        self._layout, given = layout, layout.shape(layout.channels)
        try:
            self._folder = Folder(_at_our_opset(model), PATCH, (1, layout.channels, *layout.size))
            self._target = self._folder.read(only_input(model).name, fed_by=self._entrance())
            found = self._folder.shape(self._target)
        except (ModelError, MemoryError):
            raise
        except Exception as error:  # ONNX has no one kind of error.
            raise ModelError(f"the network cannot take a patch of shape {list(given)}: {error}") from error
        self.classes = found[-1 if layout.channels_last else 1] if len(found) > 1 else 0
        if found != layout.shape(self.classes) or self._target in self._folder.constants:
            raise ModelError(
                f"the network returns the shape {list(found)} for {list(given)},"
                " but must score each class at each voxel"
            )
        self._makers = {name: node for node in self._folder.nodes for name in node.output}
        self.activation = self._last_activation()
        self._head = self._linear_head()

    @property
    def features(self) -> int:
        """Where fewer features than classes enter the last layer, it is cheaper to blend those."""
        return 0 if self._head is None else self._head.shape[1] - 1

    def converted(self, run: Callable[[np.ndarray], np.ndarray], order: Sequence[int] | None = None) -> Converted:
        """`run` is the source network, in its own layout. The classes may be put in another `order`."""
        layout, picked = self._layout, list(order or range(self.classes))
        last = self._exit(self._target if self._head is None else self._makers[self._target].input[0])
        if self._head is None and picked != list(range(self.classes)):
            last = self._folder.write("Gather", last, picked, axis=1)
        return Converted(
            graph=self._model(last),
            source=lambda patch: layout.from_network(run(layout.to_network(patch))).astype(np.float32)[:, picked],
            head=None if self._head is None else self._head[picked],
        )

    def _entrance(self) -> str:
        layout, write = self._layout, self._folder.write
        name = write("Transpose", PATCH, perm=(0, 2, 3, 4, 1)) if layout.channels_last else PATCH
        return name if layout.flat is None else write("Reshape", name, layout.shape(layout.channels))

    def _exit(self, name: str) -> str:
        layout, write = self._layout, self._folder.write
        if layout.flat is not None:
            name = write("Reshape", name, (1, *layout.size, -1) if layout.channels_last else (1, -1, *layout.size))
        return write("Transpose", name, perm=(0, 4, 1, 2, 3)) if layout.channels_last else name

    def _model(self, last: str) -> onnx.ModelProto:
        nodes, constants = needed(self._folder.nodes, [last]), self._folder.constants
        used = dict.fromkeys(name for node in nodes for name in node.input if name in constants)
        ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in (PATCH, last)]
        tensors = [numpy_helper.from_array(constants[name], name) for name in used]
        opsets = [helper.make_opsetid("", self._folder.opset)]
        graph = helper.make_graph(nodes, "network", ends[0], ends[1], tensors)
        return helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))

    def _last_activation(self) -> str | None:
        kinds, name = [], self._target
        while node := self._makers.get(name):
            kinds += [node.op_type] * (node.op_type not in _MOVES)
            name = node.input[0]
        if kinds[:2] == ["Div", "Exp"]:  # Keras spells its softmax out.
            return "softmax"
        return kinds[0].lower() if kinds[:1] in (["Softmax"], ["Sigmoid"]) else None

    def _linear_head(self) -> np.ndarray | None:
        last, constants = self._makers.get(self._target), self._folder.constants
        if not last or last.op_type != "Conv" or not all(name in constants for name in last.input[1:]):
            return None
        weights, *bias = (constants[name] for name in last.input[1:])
        # A kernel of one voxel that keeps the size, and reads every feature, has no stride, padding or groups.
        is_pointwise = max(weights.shape[2:]) == 1
        is_pointwise &= self._folder.shape(last.input[0]) == self._layout.shape(weights.shape[1])
        if not is_pointwise or self._layout.channels_last or weights.shape[1] >= self.classes:
            return None
        return np.column_stack([weights.reshape(self.classes, -1), *(bias or [np.zeros(self.classes, np.float32)])])


def only_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise ModelError(f"the network must take one tensor, but takes {[value.name for value in inputs]}")
    return inputs[0]


def _at_our_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without functions. Later opsets stay as they are, since every backend reads them."""
    model = onnx.inliner.inline_local_functions(model)
    del model.graph.output[1:]  # The rest are for deep supervision.
    model.ir_version = max(model.ir_version, 4)  # Before that, each weight had to be an input too.
    return onnx.version_converter.convert_version(model, OPSET) if opset_of(model) < OPSET else model
