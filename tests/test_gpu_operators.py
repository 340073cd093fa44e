"""The torch backend's operators against other implementations, and graphs that are not ours on every backend."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from runtime import BackendError
from runtime.backends import open_backend
from runtime.backends.onnxruntime import import_onnxruntime
from runtime.backends.torch.interpreter import Interpreter
from runtime.backends.torch.operators import OPERATORS
from runtime.backends.torch.windows import channels_last
from tests.graphs import Exported, patch_network

CPU, RANDOM = torch.device("cpu"), np.random.default_rng(0)
X = RANDOM.standard_normal((1, 4, 5, 6, 7), np.float32)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def one_node(operator, constants, attributes):
    tensors = [numpy_helper.from_array(np.array(v), f"c{n}") for n, v in enumerate(constants) if v is not None]
    inputs = ["x", *("" if v is None else f"c{n}" for n, v in enumerate(constants))]
    outputs = ["y", "rest"] if operator == "Split" else ["y"]
    ends = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    node = helper.make_node(operator, inputs, outputs, **attributes)
    graph = helper.make_graph([node], "one", *([end] for end in ends), tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


PLACINGS = ("asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners")
PLAIN = "Abs Elu Erf Exp Flatten GlobalAveragePool HardSigmoid HardSwish Identity LeakyRelu Neg ReduceMax Sigmoid"
NODES = [
    *[(name, [], {}) for name in (*PLAIN.split(), "Softmax", "Softplus", "Squeeze", "Transpose")],
    *[(name, [floats(4, 1, 1, 1)], {}) for name in ("Div", "Max", "Min", "PRelu", "Sub")],
    *[("Pad", [[0, 0, 1, 0, 2, 0, 0, 0, 1, 2]], {"mode": mode}) for mode in ("constant", "reflect", "edge")],
    *[
        ("Resize", scaling, {"mode": mode, "coordinate_transformation_mode": placing})
        for scaling in ([None, np.float32([1, 1, 2, 0.5, 1.5])], [None, None, [1, 4, 1, 12, 10]])
        for mode in ("nearest", "linear")
        for placing in PLACINGS
    ],
    ("AveragePool", [], {"kernel_shape": [3, 3, 3], "pads": [1] * 6}),
    ("AveragePool", [], {"kernel_shape": [2, 2, 2], "strides": [2, 2, 2], "ceil_mode": 1}),
    ("BatchNormalization", [floats(4), floats(4), floats(4), floats(4) ** 2], {}),
    ("Clip", [None, np.float32(0.5)], {}),
    ("Conv", [floats(3, 4, 3, 3, 3)], {}),
    ("Conv", [floats(6, 2, 1, 3, 3), floats(6)], {"group": 2, "dilations": [1, 2, 2], "strides": [2, 1, 1]}),
    ("Conv", [floats(3, 4, 3, 3, 3)], {"pads": [0, 1, 2, 1, 0, 1]}),
    ("Conv", [floats(3, 4, 2, 3, 3)], {"auto_pad": "SAME_LOWER", "strides": [1, 2, 2]}),
    ("ConvTranspose", [floats(4, 3, 3, 3, 3)], {"strides": [2] * 3, "pads": [1] * 6, "output_padding": [1] * 3}),
    ("ConvTranspose", [floats(4, 1, 3, 3, 3)], {"strides": [2] * 3, "pads": [0, 0, 0, 1, 1, 1], "group": 2}),
    ("Expand", [[2, 1, 1, 1, 1]], {}),
    ("Gather", [[[0, -1], [2, 1]]], {"axis": 2}),
    ("Gather", [1], {"axis": 1}),
    ("InstanceNormalization", [floats(4), floats(4)], {"epsilon": 0.1}),
    ("LayerNormalization", [floats(7), floats(7)], {}),
    ("MatMul", [floats(7, 2)], {}),
    ("MaxPool", [], {"kernel_shape": [2, 2, 2], "strides": [2, 2, 2]}),
    ("MaxPool", [], {"kernel_shape": [1, 2, 2], "strides": [1, 2, 2], "ceil_mode": 1}),
    ("MaxPool", [], {"kernel_shape": [3, 3, 3], "pads": [1, 0, 1, 0, 1, 1]}),
    ("PRelu", [floats(7)], {}),
    ("Pad", [[0, 1, 0, 0, -1, 0, 2, 0, 0, 0], np.float32(3)], {}),
    ("Pow", [np.float32(2)], {}),
    ("ReduceMean", [], {"axes": [2, -1], "keepdims": 0}),
    ("ReduceSum", [[1]], {}),
    ("Reshape", [[0, 2, -1]], {}),
    ("Slice", [[-1, 1], [-(2**62), 9], [2, -1], [-2, 2]], {}),
    ("Split", [], {"axis": 1}),
    ("Unsqueeze", [[-1, 0]], {}),
]


@pytest.mark.parametrize(("operator", "constants", "attributes"), NODES, ids=[node[0] for node in NODES])
def test_each_operator_agrees_with_onnx_runtime(operator, constants, attributes):
    graph = one_node(operator, constants, attributes)
    (expected,) = import_onnxruntime().InferenceSession(graph.SerializeToString()).run(None, {"x": X})
    for for_gpu in (False, True):
        actual = Interpreter(graph, CPU, for_gpu=for_gpu)(torch.from_numpy(X)).numpy()
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def test_an_unknown_operator_is_refused_by_name():
    with pytest.raises(BackendError, match="no operator Sin"):
        Interpreter(one_node("Sin", [], {}), CPU)


class Broadcasting(nn.Module):
    """An Add whose convolution is the smaller operand."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv3d(2, 2, 1)

    def forward(self, x):
        return (x + self.conv(x.mean((2, 3, 4), keepdim=True))).relu()


def monai_network(name, **options):
    return lambda: getattr(pytest.importorskip("monai.networks.nets"), name)(3, **options)


@pytest.mark.parametrize(
    "build",
    [
        Broadcasting,
        lambda: nn.Sequential(nn.GroupNorm(1, 2), nn.Mish(), nn.AvgPool3d(2), nn.Upsample(scale_factor=2), nn.GELU()),
        monai_network("UNet", in_channels=2, out_channels=3, channels=(4, 8), strides=(2,), num_res_units=2),
        monai_network("SegResNet", in_channels=2, blocks_down=(1, 1), blocks_up=(1,)),
    ],
)
def test_exported_networks_give_pytorchs_output(build):
    network = Exported.of(build(), (2, 8, 8, 16))
    actual = open_backend(network, "torch", "cpu").lanes[0].run(network.probe)
    np.testing.assert_allclose(actual, network.expected, atol=1e-4)


@pytest.mark.parametrize("name", ["openvino", "onnxruntime", "torch"])
def test_a_fixed_graph_of_several_channels_runs_on_each_cpu_backend(name):
    network = patch_network()
    backend = open_backend(network, name, "cpu", precision="fp32").verified(network)
    np.testing.assert_allclose(backend.lanes[0].run(network.probe), network.expected, atol=1e-4)


def test_a_gpus_instance_norm_is_the_same_and_keeps_the_channels_last(monkeypatch):
    x, affine = channels_last(torch.from_numpy(X)), [torch.from_numpy(floats(4)) for _ in range(2)]
    expected = OPERATORS["InstanceNormalization"](x, *affine, epsilon=0.1)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    actual = OPERATORS["InstanceNormalization"](x, *affine, epsilon=0.1)
    assert actual.stride() == x.stride() and torch.allclose(actual, expected, atol=1e-5)
