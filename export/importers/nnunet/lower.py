"""An nnU-Net as an ONNX graph of one fixed shape, written layer by layer without running it."""

import operator
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, fx, nn

from export.graphs.writer import IR_VERSION, OPSET
from runtime.model.file import INPUT, OUTPUT

_LIFTS = nn.ConvTranspose2d | nn.ConvTranspose3d
_CONVOLUTIONS = nn.Conv2d | nn.Conv3d | _LIFTS
_INSTANCE_NORMS = nn.InstanceNorm2d | nn.InstanceNorm3d
# The wider stages are small, so folding there would add many weights and save little.
WIDEST_FOLDED = 128


class _Lift(NamedTuple):
    """A transposed convolution of `source` that is not yet written, and the `skip` connection that joins it."""

    layer: Any
    source: str
    skip: str = ""


def lower(network: nn.Module, *, channels: int, outputs: int, size: tuple[int, ...]) -> onnx.ModelProto:
    """From [1, channels, *size] to [1, outputs, *size]. A 2D network's `size` starts with 1."""
    graph, traced = _Graph(), fx.symbolic_trace(network)
    is_flat = any(isinstance(module, nn.Conv2d) for module in network.modules())
    depth_axis = torch.tensor([2])
    names: dict[Any, Any] = {}
    for node in traced.graph.nodes:
        inputs = [names[source] for source in node.all_input_nodes]
        layer: Any = traced.get_submodule(node.target) if node.op == "call_module" else None
        if node.op == "placeholder":
            names[node] = graph.add("Squeeze", INPUT, depth_axis) if is_flat else INPUT
        elif node.op == "output" and is_flat:
            graph.add("Unsqueeze", inputs[0], depth_axis)
        elif isinstance(layer, _LIFTS) and layer.out_channels <= WIDEST_FOLDED:
            names[node] = _Lift(layer, inputs[0])
        elif node.target is torch.cat:
            is_folded = isinstance(inputs[0], _Lift)
            names[node] = inputs[0]._replace(skip=inputs[1]) if is_folded else graph.add("Concat", *inputs, axis=1)
        elif node.target is operator.add:
            names[node] = graph.add("Add", *inputs)
        elif layer:
            readers = [traced.get_submodule(user.target) for user in node.users if user.op == "call_module"]
            is_normalised = len(node.users) == len(readers) == 1 and isinstance(readers[0], _INSTANCE_NORMS)
            write = _folded if isinstance(inputs[0], _Lift) else _layer
            names[node] = write(graph, layer, inputs[0], keep_bias=not is_normalised)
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


def _folded(graph: _Graph, conv: Any, lift: _Lift, *, keep_bias: bool) -> str:
    """Lifting and then convolving are one transposed convolution, with about half of their arithmetic and no concat."""
    width, axes = lift.layer.out_channels, len(conv.kernel_size)
    source, kernels = lift.source, lift.layer.weight
    if lift.layer.bias is not None:
        # The bias stops at the zero padding, so it enters as a channel of ones. bf16 wants channels in pairs.
        extra = kernels.new_zeros((2, *kernels.shape[1:]))
        extra[0] = lift.layer.bias.reshape(-1, *[1] * axes)
        kernels = torch.cat([kernels, extra])
        source = graph.add("Pad", source, torch.tensor([0] * (axes + 3) + [2] + [0] * axes), torch.tensor(1.0))
    convolve = torch.conv3d if axes == 3 else torch.conv2d
    combined = convolve(kernels, conv.weight[:, :width], padding=[size - 1 for size in conv.kernel_size])
    pads = [*conv.padding] * 2
    lifted = graph.add("ConvTranspose", source, combined, pads=pads, strides=lift.layer.stride)
    bias = [conv.bias] if keep_bias and conv.bias is not None else []
    skipped = graph.add("Conv", lift.skip, conv.weight[:, width:], *bias, pads=pads, strides=conv.stride)
    return graph.add("Add", lifted, skipped)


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
