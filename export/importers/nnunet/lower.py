"""An nnU-Net as an ONNX graph of one fixed shape, written layer by layer without running it."""

import operator
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, fx, nn

from export.graphs.writer import IR_VERSION, OPSET
from runtime.model.file import INPUT, OUTPUT

_CONVOLUTIONS = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d
_INSTANCE_NORMS = nn.InstanceNorm2d | nn.InstanceNorm3d


def lower(network: nn.Module, *, channels: int, outputs: int, size: tuple[int, ...]) -> onnx.ModelProto:
    """From [1, channels, *size] to [1, outputs, *size]. A 2D network's `size` starts with 1."""
    graph, traced = _Graph(), fx.symbolic_trace(network)
    is_flat = any(isinstance(module, nn.Conv2d) for module in network.modules())
    depth_axis = torch.tensor([2])
    names: dict[Any, str] = {}
    for node in traced.graph.nodes:
        inputs = [names[source] for source in node.all_input_nodes]
        if node.op == "placeholder":
            names[node] = graph.add("Squeeze", INPUT, depth_axis) if is_flat else INPUT
        elif node.op == "output" and is_flat:
            graph.add("Unsqueeze", inputs[0], depth_axis)
        elif node.op == "call_module":
            readers = [traced.get_submodule(user.target) for user in node.users if user.op == "call_module"]
            is_normalised = len(node.users) == len(readers) == 1 and isinstance(readers[0], _INSTANCE_NORMS)
            names[node] = _layer(graph, traced.get_submodule(node.target), inputs[0], keep_bias=not is_normalised)
        elif node.target is operator.add:
            names[node] = graph.add("Add", *inputs)
        elif node.target is torch.cat:
            names[node] = graph.add("Concat", *inputs, axis=1)
    graph.nodes[-1].output[0] = OUTPUT
    source = helper.make_tensor_value_info(INPUT, onnx.TensorProto.FLOAT, [1, channels, *size])
    target = helper.make_tensor_value_info(OUTPUT, onnx.TensorProto.FLOAT, [1, outputs, *size])
    whole = helper.make_graph(graph.nodes, "slabseg", [source], [target], graph.constants)
    return helper.make_model(whole, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, kind: str, *inputs: str | Tensor, **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, [self._name(x) for x in inputs], [name], name, **attributes))
        return name

    def _name(self, value: str | Tensor) -> str:
        if isinstance(value, str):
            return value
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value.detach()), name))
        return name


def _layer(graph: _Graph, layer: Any, x: str, *, keep_bias: bool) -> str:
    """Instance norm subtracts the mean, so a bias just before it does nothing."""
    if isinstance(layer, _CONVOLUTIONS):
        bias = [layer.bias] if keep_bias and layer.bias is not None else []
        kind = "ConvTranspose" if layer.transposed else "Conv"
        return graph.add(kind, x, layer.weight, *bias, pads=[*layer.padding] * 2, strides=layer.stride)
    if isinstance(layer, nn.LeakyReLU):
        return graph.add("LeakyRelu", x, alpha=float(layer.negative_slope))
    if isinstance(layer, nn.AvgPool2d | nn.AvgPool3d):
        return graph.add("AveragePool", x, kernel_shape=layer.kernel_size, strides=layer.stride)
    if isinstance(layer, nn.Identity):
        return x
    count = layer.num_features
    affine = (layer.weight, layer.bias) if layer.affine else (torch.ones(count), torch.zeros(count))
    if isinstance(layer, _INSTANCE_NORMS):
        return graph.add("InstanceNormalization", x, *affine, epsilon=layer.eps)
    return graph.add("BatchNormalization", x, *affine, layer.running_mean, layer.running_var, epsilon=layer.eps)
