"""Writes an ONNX graph node by node. Weights are inputs, which the runtime binds on loading."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from export.graphs.assemblies import whole
from runtime.model.file import INPUT, OUTPUT, Precision
from runtime.model.spec import ModelSpec
from runtime.model.weights import Assembly

# Within reach of ONNX Runtime's last release for Pascal cards, and of TensorRT 10.
OPSET, IR_VERSION = 17, 8
Operand = str | Assembly | tuple[int, ...] | float
_END = 2**31 - 1


class GraphBuilder:
    def __init__(self, stored: Mapping[str, np.ndarray]) -> None:
        self._stored = stored
        self._nodes: list[onnx.NodeProto] = []
        self._weights: dict[Assembly, str] = {}
        self._constants: dict[tuple[int, ...] | float, str] = {}
        self.input = "input"

    @property
    def assemblies(self) -> dict[str, Assembly]:
        return {name: assembly for assembly, name in self._weights.items()}

    def stored(self, name: str) -> Assembly:
        return whole(name, self._stored[name].shape)

    def layer(self, name: str) -> tuple[Assembly, Assembly]:
        return self.stored(f"{name}.weight"), self.stored(f"{name}.bias")

    def node(self, operator: str, *inputs: Operand, **attributes: Any) -> str:
        return self._emit(operator, inputs, 1, attributes)[0]

    def split(self, x: str, sizes: Sequence[int]) -> list[str]:
        """Along the channels."""
        return self._emit("Split", (x, tuple(sizes)), len(sizes), {"axis": 1})

    def trim(self, x: str, axis: int, front: int, back: int) -> str:
        return self.node("Slice", x, (front,), (-back or _END,), (axis,)) if front or back else x

    def conv(self, x: str, weight: Assembly, bias: Assembly | None = None, pads: Sequence[int] | None = None) -> str:
        """Keeps the size, unless `pads` says otherwise."""
        pads = [size // 2 for size in weight.shape[2:]] if pads is None else list(pads)
        return self.node("Conv", x, weight, *([bias] if bias else []), pads=pads * 2, strides=[1] * len(pads))

    def pool(self, x: str, size: Sequence[int]) -> str:
        return self.node("MaxPool", x, kernel_shape=size, strides=size)

    def serialise(self, logits: str, spec: ModelSpec, precision: Precision) -> bytes:
        """Either graph takes and returns FP32, so the pipeline is the same for both."""
        single = onnx.TensorProto.FLOAT
        inner = single if precision == "fp32" else onnx.TensorProto.FLOAT16
        nodes = [
            helper.make_node("Cast", [INPUT], [self.input], to=inner),
            *self._nodes,
            helper.make_node("Cast", [logits], [OUTPUT], to=single),
        ]
        depth, keep = ("depth", "kept") if spec.slabs.any_depth else (spec.slabs.depth, spec.slabs.keep)
        inputs = [helper.make_tensor_value_info(INPUT, single, [1, len(spec.inputs), depth, "height", "width"])]
        for weight, name in self._weights.items():
            shape = (*weight.shape[1::-1], *weight.shape[2:]) if weight.transposed else weight.shape
            inputs.append(helper.make_tensor_value_info(name, inner, shape))
        output = helper.make_tensor_value_info(OUTPUT, single, [1, len(spec.labels), keep, "height", "width"])
        real = helper.tensor_dtype_to_np_dtype(inner)
        constants = [
            numpy_helper.from_array(np.array(value, real if isinstance(value, float) else np.int64), name)
            for value, name in self._constants.items()
        ]
        graph = helper.make_graph(nodes, "slabseg", inputs, [output], constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
        return model.SerializeToString()

    def _emit(self, operator: str, inputs: Sequence[Operand], count: int, attributes: dict[str, Any]) -> list[str]:
        name = f"{operator}_{len(self._nodes)}"
        outputs = [f"{name}_{number}" for number in range(count)]
        self._nodes.append(helper.make_node(operator, [self._name(x) for x in inputs], outputs, name, **attributes))
        return outputs

    def _name(self, value: Operand) -> str:
        if isinstance(value, Assembly):
            return self._weights.setdefault(value, f"weight_{len(self._weights)}")
        return (
            value if isinstance(value, str) else self._constants.setdefault(value, f"constant_{len(self._constants)}")
        )
