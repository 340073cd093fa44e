"""Any ONNX network as a graph of one fixed shape, from [1, channels, *patch] to [1, classes, *patch]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from export.importers.assemble import Converted
from export.importers.onnx.folding import Folder, needed
from runtime.errors import ModelError
from runtime.model.patch_graph import Shape

OPSET = 17
_MOVES = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Slice", "Concat")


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
        self._layout, self._source = layout, only_input(model).name
        try:
            model = _at_our_opset(model)
            del model.graph.output[1:]  # The rest are for deep supervision.
            folder = Folder(model, self._source, layout.shape(layout.channels))
            self._target = folder.name_of(model.graph.output[0].name)
            found = folder.shapes[self._target]
        except (ModelError, MemoryError):
            raise
        except Exception as error:  # ONNX has no one kind of error.
            given = list(layout.shape(layout.channels))
            raise ModelError(f"the network cannot take a patch of shape {given}: {error}") from error
        self.classes = found[-1 if layout.channels_last else 1] if len(found) > 1 else 0
        if found != layout.shape(self.classes):
            raise ModelError(
                f"the network returns the shape {list(found)} for {list(layout.shape(layout.channels))},"
                " but must score each class at each voxel"
            )
        self._opset, self._constants = _opset(model), folder.constants
        self._nodes = needed(folder.nodes, [self._target])
        self.activation = self._last_activation()
        self._head = self._linear_head()

    @property
    def features(self) -> int:
        """Where fewer features than classes enter the last layer, it is cheaper to blend those."""
        return 0 if self._head is None else self._head.shape[1] - 1

    def converted(self, run: Callable[[np.ndarray], np.ndarray], order: Sequence[int] | None = None) -> Converted:
        """`run` is the source network, in its own layout. The classes may be put in another `order`."""
        layout, picked = self._layout, list(order or range(self.classes))
        nodes, constants = list(self._nodes), dict(self._constants)

        def step(kind: str, source: str, *setting: Sequence[int], **attributes: object) -> onnx.NodeProto:
            name = f"slabseg_{kind}_{len(nodes)}"
            settings = {f"{name}_setting": np.array(values, np.int64) for values in setting}
            constants.update(settings)
            return helper.make_node(kind, [source, *settings], [name], **attributes)  # type: ignore[arg-type]

        def then(kind: str, source: str, *setting: Sequence[int], **attributes: object) -> str:
            nodes.append(step(kind, source, *setting, **attributes))
            return nodes[-1].output[0]

        last = self._target if self._head is None else nodes.pop().input[0]
        body, start = len(nodes), "slabseg_patch"
        first = then("Transpose", start, perm=(0, 2, 3, 4, 1)) if layout.channels_last else start
        if layout.flat is not None:
            first = then("Reshape", first, layout.shape(layout.channels))
        nodes[:] = [*nodes[body:], *(_renamed(node, self._source, first) for node in nodes[:body])]
        if layout.flat is not None:
            last = then("Reshape", last, (1, *layout.size, -1) if layout.channels_last else (1, -1, *layout.size))
        if layout.channels_last:
            last = then("Transpose", last, perm=(0, 4, 1, 2, 3))
        if self._head is None and picked != list(range(self.classes)):
            last = then("Gather", last, picked, axis=1)
        return Converted(
            graph=self._model(nodes, constants, start, last),
            source=lambda patch: layout.from_network(run(layout.to_network(patch))).astype(np.float32)[:, picked],
            head=None if self._head is None else self._head[picked],
        )

    def _model(self, nodes: list[onnx.NodeProto], constants: dict, start: str, last: str) -> onnx.ModelProto:
        used = dict.fromkeys(name for node in nodes for name in node.input if name in constants)
        ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in (start, last)]
        tensors = [numpy_helper.from_array(constants[name], name) for name in used]
        opsets = [helper.make_opsetid("", self._opset)]
        graph = helper.make_graph(nodes, "network", ends[0], ends[1], tensors)
        return helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))

    def _last_activation(self) -> str | None:
        makers = {name: node for node in self._nodes for name in node.output}
        node = makers.get(self._target)
        while node and node.op_type in _MOVES:
            node = makers.get(node.input[0])
        return node.op_type.lower() if node and node.op_type in ("Softmax", "Sigmoid") else None

    def _linear_head(self) -> np.ndarray | None:
        last = self._nodes[-1] if self._nodes else None
        if not last or last.op_type != "Conv" or not all(name in self._constants for name in last.input[1:]):
            return None
        weights, *bias = (self._constants[name] for name in last.input[1:])
        plain = {"pads": 0, "strides": 1, "group": 1}
        if any(
            np.any(np.not_equal(helper.get_attribute_value(a), plain[a.name]))
            for a in last.attribute
            if a.name in plain
        ):
            return None
        if self._layout.channels_last or max(weights.shape[2:]) > 1 or weights.shape[1] >= self.classes:
            return None
        return np.column_stack([weights.reshape(self.classes, -1), *(bias or [np.zeros(self.classes, np.float32)])])


def only_input(model: onnx.ModelProto) -> onnx.ValueInfoProto:
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    if len(inputs) != 1:
        raise ModelError(f"the network must take one tensor, but takes {[value.name for value in inputs]}")
    return inputs[0]


def _opset(model: onnx.ModelProto) -> int:
    return max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def _at_our_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without functions. Later opsets stay as they are, since every backend reads them."""
    model = onnx.inliner.inline_local_functions(model)
    model.ir_version = max(model.ir_version, 4)  # Before that, each weight had to be an input too.
    return onnx.version_converter.convert_version(model, OPSET) if _opset(model) < OPSET else model


def _renamed(node: onnx.NodeProto, old: str, new: str) -> onnx.NodeProto:
    node.input[:] = [new if name == old else name for name in node.input]
    return node
