"""An ONNX graph as a list of steps."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


@dataclass
class Step:
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def read_graph(graph: onnx.GraphProto) -> tuple[list[Step], dict[str, np.ndarray]]:
    """Its steps, and its constants by name."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    steps = []
    for node in graph.node:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        if node.op_type == "Constant":
            (value,) = attributes.values()
            kind = np.float32 if attributes.keys() & {"value_float", "value_floats"} else np.int64
            constants[node.output[0]] = numpy_helper.to_array(value) if "value" in attributes else np.array(value, kind)
        elif node.op_type == "Identity" and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]
        else:
            counted = {"num_outputs": len(node.output)} if node.op_type == "Split" else {}
            steps.append(Step(node.op_type, [*node.input], [*node.output], attributes | counted))
    return steps, constants


def fuse(steps: list[Step]) -> list[Step]:
    """Move each convolution into the Add, and then the Relu, that alone reads it."""
    readers = Counter(name for step in steps for name in step.inputs)
    done: dict[str, Step] = {}
    for step in steps:
        name = step.inputs[-1]
        before = done.get(name)
        if before and before.operator == "Conv" and readers[name] == 1 and not before.attributes.get("relu"):
            if step.operator == "Relu":
                step = Step("Conv", done.pop(name).inputs, step.outputs, before.attributes | {"relu": True})
            elif step.operator == "Add" and len(before.inputs) < 4:
                inputs = [*done.pop(name).inputs, ""][:3]
                step = Step("Conv", [*inputs, step.inputs[0]], step.outputs, before.attributes)
        done[step.outputs[0]] = step
    return list(done.values())
