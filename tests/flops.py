"""Counting work, so that the rewrites' savings can be tested."""

import math

import onnx
import torch
from torch.utils.flop_counter import FlopCounterMode

from export.networks import NetworkConfig
from runtime.model.graph import tensor_shapes


def graph_flops(model: onnx.ModelProto, slab: tuple[int, ...]) -> int:
    """Of an exported graph's convolutions, for one slab."""
    shapes = tensor_shapes(model, slab) | {tensor.name: list(tensor.dims) for tensor in model.graph.initializer}
    total = 0
    for node in model.graph.node:
        if node.op_type.startswith("Conv"):
            visited = shapes[node.output[0] if node.op_type == "Conv" else node.input[0]]
            total += 2 * math.prod(visited) * math.prod(shapes[node.input[1]][1:])
    return total


def network_flops(config: NetworkConfig, slab: tuple[int, ...]) -> int:
    """Of the PyTorch network's convolutions, for the same slab."""
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        config.build().eval()(torch.empty(1, 1, *slab))
    return counter.get_total_flops()
