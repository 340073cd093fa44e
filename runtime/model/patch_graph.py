"""An imported network's ONNX graph: FP32, of one fixed shape, with its weights inside."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

# All that an import may hold, and so all that a backend must run.
OPERATORS = frozenset({
    "Abs", "Add", "AveragePool", "BatchNormalization", "Clip", "Concat", "Conv", "ConvTranspose", "Div", "Elu", "Erf",
    "Exp", "Expand", "Flatten", "Gather", "Gelu", "Gemm", "GlobalAveragePool", "GroupNormalization", "HardSigmoid",
    "HardSwish", "Identity", "InstanceNormalization", "LayerNormalization", "LeakyRelu", "Log", "MatMul", "Max",
    "MaxPool", "Min", "Mish", "Mul", "Neg", "PRelu", "Pad", "Pow", "Reciprocal", "ReduceMax", "ReduceMean",
    "ReduceSum", "Relu", "Reshape", "Resize", "Sigmoid", "Slice", "Softmax", "Softplus", "Split", "Sqrt", "Squeeze",
    "Sub", "Tanh", "Transpose", "Unsqueeze",
})  # fmt: skip
MAX_TENSOR_ELEMENTS = 2**31 - 1
_Kind = onnx.AttributeProto
_PLAIN_ATTRIBUTES = (_Kind.INT, _Kind.INTS, _Kind.FLOAT, _Kind.FLOATS, _Kind.STRING)
_SINGLE, _HALF = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
Shape = tuple[int, ...]


def check_plain(model: onnx.ModelProto, operators: frozenset[str] = OPERATORS) -> None:
    """Raises ValueError for a graph that could do more than arithmetic on what the file holds."""
    graph = model.graph
    if model.functions or model.training_info or graph.sparse_initializer:
        raise ValueError("its graph holds more than plain operators")
    if any(tensor.external_data or tensor.data_location for tensor in graph.initializer):
        raise ValueError("its graph refers to data outside the file")
    for node in graph.node:
        if node.domain or node.op_type not in operators or any(a.type not in _PLAIN_ATTRIBUTES for a in node.attribute):
            raise ValueError(f"its graph uses the operator {node.op_type!r} in a way that is not allowed")


def checked(serialised: bytes, ends: dict[str, Shape]) -> onnx.ModelProto:
    """The graph, if it is plain and leads from the first of these float32 tensors to the second."""
    model = onnx.load_model_from_string(serialised)
    check_plain(model)
    del model.graph.value_info[:]
    stated = [*model.graph.input, *model.graph.output]
    if [(value.name, shape_of(value)) for value in stated] != [(name, (1, *shape)) for name, shape in ends.items()]:
        raise ValueError("its graph's input or output is not what its manifest states")
    if any(value.type.tensor_type.elem_type != _SINGLE for value in stated):
        raise ValueError("its graph does not take and return float32")
    if not all(0 < math.prod(shape) <= MAX_TENSOR_ELEMENTS for shape in tensor_shapes(model).values()):
        raise ValueError("its graph has a tensor of unknown or excessive size")
    return model


def tensor_shapes(model: onnx.ModelProto) -> dict[str, Shape]:
    """The shape of each node's outputs, with 0 for a size that is unknown."""
    graph = model.graph
    # Inference copies the graph several times, so the weights are left out of it.
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= 64]
    large = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > 64]
    inputs = [*graph.input, *(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large)]
    outline = helper.make_graph(graph.node, "outline", inputs, graph.output, small)
    light = helper.make_model(outline, opset_imports=model.opset_import, ir_version=model.ir_version)
    inferred = onnx.shape_inference.infer_shapes(light, check_type=True, strict_mode=True).graph
    known = {value.name: shape_of(value) for value in (*inferred.value_info, *inferred.output)}
    return {name: known.get(name, (0,)) for node in graph.node for name in node.output if name}


def shape_of(value: onnx.ValueInfoProto) -> Shape:
    tensor = value.type.tensor_type
    return tuple(dimension.dim_value for dimension in tensor.shape.dim) if tensor.HasField("shape") else (0,)


def to_half(model: onnx.ModelProto) -> onnx.ModelProto:
    """In place: FP16 inside, and still float32 at both ends."""
    graph = model.graph
    scales = {name for node in graph.node if node.op_type == "Resize" for name in node.input[2:3]}
    for tensor in graph.initializer:
        if tensor.data_type == _SINGLE and tensor.name not in scales:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    source, target = graph.input[0].name, graph.output[0].name
    inner = {source: f"{source}_half", target: f"{target}_half"}
    for node in graph.node:
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    graph.node.insert(0, helper.make_node("Cast", [source], [inner[source]], to=_HALF))
    graph.node.append(helper.make_node("Cast", [inner[target]], [target], to=_SINGLE))
    return model
