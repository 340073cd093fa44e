"""Work out all that a graph computes from constants and shapes alone, so that only arithmetic on the scan is left."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from export.importers.onnx.lowering import LOWERINGS
from runtime.errors import ModelError
from runtime.model.patch_graph import MAX_TENSOR_ELEMENTS, OPERATORS, Shape, shape_of

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
MAX_CONSTANT_ELEMENTS = 2**28
# Shape inference needs the values of sizes, axes and scales, and of nothing longer.
SETTING_ELEMENTS = 64


class Folder:
    """Builds a graph from a `source` tensor. Its `nodes` are just those that depend on that, all in float32."""

    def __init__(self, model: onnx.ModelProto, source: str, shape: Shape) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}
        self.opset, self._shapes = opset_of(model), {source: shape}
        self._model, self._aliases = model, dict[str, str]()

    def read(self, source: str, fed_by: str) -> str:
        """Put the model's input `source` behind one of our tensors, and return its output."""
        self._aliases[source] = fed_by
        self._read(self._model.graph)
        return self._name_of(self._model.graph.output[0].name)

    def _name_of(self, name: str) -> str:
        """Of the tensor that this one merely copies, if it does."""
        return self._aliases.get(name, name)

    def shape(self, name: str) -> Shape:
        return self.constants[name].shape if name in self.constants else self._shapes[name]

    def write(self, kind: str, *inputs: str | Sequence[int], **attributes: Any) -> str:
        """Add a node, and return its output. Whole numbers become a constant."""
        output = f"slabseg_{len(self._shapes) + len(self.constants)}"
        names = [each if isinstance(each, str) else f"{output}_{number}" for number, each in enumerate(inputs)]
        self.constants |= {n: np.array(each, np.int64) for n, each in zip(names, inputs, strict=True) if n != each}
        self._take(helper.make_node(kind, names, [output], **attributes))
        return output

    def _read(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            self._hold(tensor.name, numpy_helper.to_array(tensor))
        for original in needed(graph.node, [value.name for value in graph.output]):
            node = onnx.NodeProto()
            node.CopyFrom(original)
            node.input[:] = map(self._name_of, node.input)
            self._take(node)

    def _take(self, node: onnx.NodeProto) -> None:
        kind, inputs = node.op_type, [name for name in node.input if name]
        if node.domain not in ("", "ai.onnx"):
            raise ModelError(f"the network uses the custom operator {node.domain}.{kind}, which cannot be imported")
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        is_constant = all(name in self.constants for name in inputs)
        if kind == "If" and is_constant:
            branch = attributes["then_branch" if self.constants[inputs[0]].item() else "else_branch"]
            self._read(branch)
            self._aliases |= {n: self._name_of(v.name) for n, v in zip(node.output, branch.output, strict=True)}
        elif kind == "Constant" and "value" in attributes:
            self._hold(node.output[0], numpy_helper.to_array(attributes["value"]))
        elif kind in ("Shape", "Size"):
            sizes = np.array(self.shape(inputs[0])[attributes.get("start") : attributes.get("end")], np.int64)
            self._hold(node.output[0], sizes if kind == "Shape" else sizes.prod())
        elif kind in ("Identity", "Dropout") or (not is_constant and self._casts_to_float(node, attributes)):
            self._aliases[node.output[0]] = inputs[0]
        elif kind == "CastLike" and inputs[0] in self.constants and not is_constant:
            self._hold(node.output[0], self.constants[inputs[0]].astype(np.float32))
        elif is_constant and kind not in ("Loop", "Scan") and not kind.startswith(("Random", "Bernoulli")):
            self._compute(node)
        elif kind in LOWERINGS:
            self._aliases[node.output[0]] = LOWERINGS[kind](self, *inputs, **attributes)
        elif kind in OPERATORS:
            self._shapes |= self._inferred(node, most=MAX_TENSOR_ELEMENTS)
            self.nodes.append(helper.make_node(kind, node.input, node.output))  # Names and notes may hold paths.
            self.nodes[-1].attribute.extend(node.attribute)
        else:
            hint = "; export it without that, so that it returns scores" if kind == "ArgMax" else ""
            raise ModelError(f"the network uses the operator {kind}, which cannot be imported{hint}")

    def _casts_to_float(self, node: onnx.NodeProto, attributes: dict) -> bool:
        if node.op_type != "CastLike" or node.input[0] in self.constants:
            return node.op_type == "Cast" and attributes["to"] in FLOATS
        return node.input[1] not in self.constants or self.constants[node.input[1]].dtype == np.float32

    def _hold(self, name: str, value: Any) -> None:
        value = np.asarray(value)
        is_float = helper.np_dtype_to_tensor_dtype(value.dtype) in FLOATS
        self.constants[name] = value.astype(np.float32, copy=False) if is_float else value

    def _compute(self, node: onnx.NodeProto) -> None:
        self._inferred(node, most=MAX_CONSTANT_ELEMENTS)
        feed = {name: self.constants[name] for name in node.input if name}
        for name, value in zip(node.output, ReferenceEvaluator(self._alone(node)).run(None, feed), strict=True):
            self._hold(name, value)

    def _inferred(self, node: onnx.NodeProto, most: int) -> dict[str, Shape]:
        graph = onnx.shape_inference.infer_shapes(self._alone(node), strict_mode=True).graph
        shapes = {value.name: shape_of(value) for value in graph.output}
        if any(math.prod(shape) > most for shape in shapes.values()):
            raise ModelError(f"the network's {node.op_type} makes a tensor of over {most:,} values")
        return shapes

    def _alone(self, node: onnx.NodeProto) -> onnx.ModelProto:
        inputs, settings = [], []
        for name in dict.fromkeys(filter(None, node.input)):
            value = self.constants.get(name)
            if value is not None and value.size <= SETTING_ELEMENTS:
                settings.append(numpy_helper.from_array(value, name))
            else:
                kind = TensorProto.FLOAT if value is None else helper.np_dtype_to_tensor_dtype(value.dtype)
                inputs.append(helper.make_tensor_value_info(name, kind, self.shape(name)))
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = helper.make_graph([node], "node", inputs, outputs, settings)
        return helper.make_model(graph, opset_imports=self._model.opset_import)


def opset_of(model: onnx.ModelProto) -> int:
    return max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))


def needed(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    """The nodes that lead to these tensors, in their order."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(_read_by(node))
            kept.append(node)
    return kept[::-1]


def _read_by(node: onnx.NodeProto) -> set[str]:
    inner = (_read_by(each) for attribute in node.attribute for each in attribute.g.node)
    return set(filter(None, node.input)).union(*inner)
