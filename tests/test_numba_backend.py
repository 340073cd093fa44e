"""Our own kernels for nnU-Nets, against PyTorch and the other backends."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from runtime import BackendError, Scan, Segmenter
from runtime.backends import numba, open_backend
from runtime.backends.base import AbsentError
from runtime.backends.numba import convolution, winograd
from runtime.backends.numba.program import Program
from runtime.backends.numba.workspace import Buffer, Workspace, place
from runtime.model.file import relative_error
from tests.graphs import Exported, small_nnunet
from tests.models import tiny_model

CHANNELS = st.sampled_from([1, 3, 16, 17, 70])
AVX2 = {"avx2", "fma"}


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 4, 1)


class Wired(nn.Module):
    """Tensors that are read again after a layer that could have worked in place."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv3d(5, 5, 3, padding=1) for _ in range(3))
        self.norm = nn.InstanceNorm3d(5, affine=True)

    def forward(self, x):
        normalised = self.norm(x)
        active = nn.functional.leaky_relu(normalised, 0.2)
        summed = active + self.convs[0](active)
        again = (summed + self.convs[1](x)).relu()
        return torch.cat([x, normalised, summed, self.convs[2](again) + again], 1)


def computed(layer, shape, threads=2):
    """Ours and PyTorch's. The memory starts as NaN, so that nothing unwritten is read unnoticed."""
    network = Exported.of(nn.Sequential(layer, ChannelsLast()), shape)
    program = Program(network.graph("fp32").graph, threads)
    space = Workspace(program.floats, threads)
    space.flat(Buffer((), program.floats))[:] = np.nan
    lane = numba._ProgramLane(program, space, network.expected.shape)
    try:
        return lane.run(network.probe), network.expected
    finally:
        space.close()


@settings(max_examples=60)
@given(
    axes=st.tuples(*[st.tuples(st.integers(3, 13), st.sampled_from([1, 3, 3, 2]), st.integers(0, 1))] * 3),
    channels=st.tuples(CHANNELS, CHANNELS),
    strides=st.sampled_from([(1, 1, 1), (1, 1, 1), (2, 2, 2), (1, 2, 3)]),
    transposed=st.booleans(),
    threads=st.integers(1, 3),
)
def test_a_convolution_of_any_shape_gives_pytorchs_output(axes, channels, strides, transposed, threads):
    size, taps, padding = zip(*axes, strict=True)
    torch.manual_seed(0)
    if transposed:
        layer = nn.ConvTranspose3d(*channels, tuple(np.multiply(2, padding) + strides), strides, padding)
    else:
        layer = nn.Conv3d(*channels, taps, strides, padding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "FEWEST_TILES", 2)
        assert relative_error(*computed(layer, (channels[0], *size), threads)) < 2e-5


def test_a_tensor_that_is_read_later_is_not_overwritten():
    torch.manual_seed(0)
    assert relative_error(*computed(Wired(), (5, 12, 13, 14))) < 2e-5


def test_instance_norm_keeps_its_precision_far_from_zero():
    shifted = nn.Conv3d(1, 2, 1)
    shifted.weight.data[:], shifted.bias.data[:] = 1, 1000
    ours, theirs = computed(nn.Sequential(shifted, nn.InstanceNorm3d(2, affine=True)), (1, 20, 21, 22))
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 9), st.integers(0, 4)), min_size=1, max_size=12))
def test_buffers_that_are_needed_together_never_overlap(needs):
    buffers = [Buffer((), floats, first, first + length) for floats, first, length in needs]
    floats = place(buffers)
    for moment in range(14):
        owners = np.zeros(floats, int)
        for buffer in (buffer for buffer in buffers if buffer.first <= moment <= buffer.last):
            owners[np.arange(buffer.floats) + buffer.offset] += 1
        assert owners.max() <= 1


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv3d(2, 2, 3, dilation=2),
        nn.Conv3d(2, 2, 3, groups=2),
        nn.ConvTranspose3d(2, 2, 3, 2),
        nn.AvgPool3d(3, 2),
        nn.ConstantPad3d(1, 2.0),
        nn.Sigmoid(),
    ],
    ids=str,
)
def test_what_it_cannot_compute_it_declines(layer):
    with pytest.raises(AbsentError, match="only networks like nnU-Net's"):
        computed(layer, (2, 7, 7, 7))


def test_it_declines_our_own_models():
    with pytest.raises(AbsentError, match="only imported networks"):
        Segmenter(tiny_model(), backend="numba")


@pytest.mark.parametrize("options", [{}, {"folds": 2, "residual": True}], ids=["features", "folds"])
def test_a_scan_gets_onnx_runtimes_mask(options):
    model, scan = small_nnunet(**options), Scan(np.random.default_rng(0).random((24, 30, 20), np.float32), np.eye(4))
    ours, theirs = (Segmenter(model, backend=name, device="cpu").segment(scan) for name in ("numba", "onnxruntime"))
    assert (ours.backend, ours.precision) == ("numba", "fp32") and len(np.unique(theirs.mask)) > 3
    assert np.mean(ours.mask == theirs.mask) > 0.999


@pytest.mark.parametrize(
    ("features", "precision", "is_worth_it", "expected"),
    [
        (AVX2, "auto", True, "numba"),
        (AVX2, "auto", False, "openvino"),
        (AVX2 | {"avx512bf16"}, "auto", True, "openvino"),
        (AVX2 | {"avx512bf16"}, "fp32", True, "numba"),
        (set(), "fp32", True, "openvino"),
    ],
)
def test_auto_takes_it_for_large_networks_in_fp32(monkeypatch, features, precision, is_worth_it, expected):
    monkeypatch.setattr(numba, "cpu_features", lambda: features)
    if is_worth_it:
        monkeypatch.setattr(numba, "FEWEST_PRODUCTS", 0)
        monkeypatch.setattr(numba, "LEAST_SAVING", 0)
    backend = open_backend(small_nnunet().networks[0], device="cpu", precision=precision)
    assert backend.name == expected and not backend.warnings


def test_it_is_refused_on_a_processor_where_it_computes_wrongly(monkeypatch, tmp_path):
    monkeypatch.setenv("SLABSEG_CACHE", str(tmp_path))
    monkeypatch.setattr(convolution, "kernel_to_points", lambda: winograd.kernel_to_points()[::-1])
    with pytest.raises(BackendError, match="off the model's reference"):
        open_backend(small_nnunet().networks[0], "numba")
    assert not list(tmp_path.iterdir())
