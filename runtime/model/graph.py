"""A model's ONNX graph, checked and with its weights bound."""

import copy
import math
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from runtime.model.patch_graph import check_plain
from runtime.model.spec import Slabs
from runtime.model.weights import Assembly

# All that the export may emit, and so all that a backend must run.
OPERATORS = frozenset({
    "Add", "Cast", "Clip", "Concat", "Conv", "ConvTranspose", "Elu", "MaxPool",
    "Mul", "Relu", "Slice", "Split", "Squeeze", "Tanh", "Transpose", "Unsqueeze",
})  # fmt: skip
MAX_WEIGHTS = 2**29


def bind(
    serialised: bytes,
    assemblies: Mapping[str, Assembly],
    stored: Mapping[str, np.ndarray],
    plan: Slabs,
    stated_elements: float,
) -> onnx.ModelProto:
    """Turn every input but the first, the slab, into a constant. Raises ValueError for a graph that is not ours."""
    model = onnx.load_model_from_string(serialised)
    graph = model.graph
    check_plain(model, OPERATORS)
    if sum(math.prod(assemblies[weight.name].shape) for weight in graph.input[1:]) > MAX_WEIGHTS:
        raise ValueError(f"its graph has over {MAX_WEIGHTS:,} weights")
    onnx.checker.check_model(model, full_check=True)
    # Backends size their tiles by the stated figure, so it is what keeps a graph from exhausting memory.
    if elements_per_pixel(model, plan) > stated_elements:
        raise ValueError("its graph's tensors are larger than its manifest states")
    for weight in graph.input[1:]:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(weight.type.tensor_type.elem_type)
        graph.initializer.append(
            numpy_helper.from_array(assemblies[weight.name].build(stored).astype(dtype), weight.name)
        )
    del graph.input[1:]
    return model


def tensor_shapes(model: onnx.ModelProto, slab: tuple[int, ...]) -> dict[str, list[int]]:
    """The shape of each intermediate tensor, for one shape of slab."""
    model = copy.deepcopy(model)
    del model.graph.value_info[:]
    for dimension, size in zip(model.graph.input[0].type.tensor_type.shape.dim[2:], slab, strict=True):
        dimension.dim_value = size
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph.value_info
    return {value.name: [d.dim_value for d in value.type.tensor_type.shape.dim] for value in inferred}


def elements_per_pixel(model: onnx.ModelProto, plan: Slabs) -> float:
    """The size of the graph's largest tensor, over the pixels of a slab's plane."""
    side = 4 * plan.plane_multiple
    shapes = tensor_shapes(model, (plan.depth, side, side)).values()
    return max((math.prod(s) if min(s, default=0) > 0 else math.inf for s in shapes), default=0) / side**2
