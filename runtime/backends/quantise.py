"""A graph's convolutions in INT8, from the ranges that the export measured."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper


def quantise(
    model: onnx.ModelProto, ranges: Mapping[str, tuple[float, float]], largest_weight: int = 127
) -> onnx.ModelProto:
    """In place. A convolution whose input has a range reads it as uint8, through int8 weights scaled by channel."""
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    copies = {node.output[0] for node in graph.node if node.op_type in ("Concat", "MaxPool", "Slice")}
    nodes, done = [], set()

    def constants(name: str, **values: np.ndarray) -> list[str]:
        graph.initializer.extend(numpy_helper.from_array(value, f"{name}_{role}") for role, value in values.items())
        return [f"{name}_{role}" for role in values]

    for node in graph.node:
        if node.op_type == "Conv" and node.input[0] in ranges:
            x, weight = node.input[:2]
            if x not in done:
                low, high = ranges[x]
                step = (high - low) / 255
                scale = constants(x, step=np.array(step, np.float32), zero=np.array(round(-low / step), np.uint8))
                source = f"{x}_floored" if x in copies else x
                if x in copies:
                    # This changes no value. OpenVINO fuses the rounding into it, where alone it takes three passes.
                    nodes.append(helper.make_node("Max", [x, *constants(x, low=np.array(low, np.float32))], [source]))
                nodes.append(helper.make_node("QuantizeLinear", [source, *scale], [f"{x}_levels"]))
                nodes.append(helper.make_node("DequantizeLinear", [f"{x}_levels", *scale], [f"{x}_int8"]))
            if weight not in done:
                values = numpy_helper.to_array(weights[weight])
                steps = (
                    np.abs(values).max(axis=tuple(range(1, values.ndim)), keepdims=True).clip(min=1e-12)
                    / largest_weight
                )
                levels = constants(weight, levels=np.round(values / steps).astype(np.int8), step=steps.ravel())
                nodes.append(helper.make_node("DequantizeLinear", levels, [f"{weight}_int8"], axis=0))
            done |= {x, weight}
            node.input[:2] = f"{x}_int8", f"{weight}_int8"
        nodes.append(node)
    read = {name for node in nodes for name in node.input}
    constants_read = [tensor for tensor in graph.initializer if tensor.name in read]
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, constants_read))
    return model
