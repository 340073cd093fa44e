"""Buffer, stream, cache and fall-back logic of the GPU backends, without a GPU."""

import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch

from runtime import BackendError, Segmenter, backends
from runtime.backends import cuda, tensorrt
from runtime.backends import torch as torch_backend
from runtime.backends.base import Backend, largest_plane
from runtime.backends.onnxruntime import CUDA, import_onnxruntime
from runtime.backends.tensorrt.engine import log_of
from runtime.backends.torch import interpreter
from runtime.pipeline.run import segment_scan
from tests.fake_cuda import FakeDriver, fake_runtime
from tests.models import DENSE, SENSOR, tiny_model
from tests.phantoms import phantom

SCAN = phantom((23, 37, 30), (1, 1, 2))


def expected_mask(model, scan=SCAN):
    return Segmenter(model, backend="torch", device="cpu").segment(scan).mask


@pytest.fixture
def driver(monkeypatch, tmp_path):
    fake = FakeDriver(pytest.importorskip("cuda.bindings.driver", reason="needs the [rtx] extra"))
    monkeypatch.setattr(cuda, "require", lambda *_: fake.module)
    monkeypatch.setattr(backends, "has_nvidia_driver", lambda: True)
    monkeypatch.setenv("SLABSEG_CACHE", str(tmp_path))
    return fake


@pytest.fixture
def engines(driver, monkeypatch):
    """Call it with a model. Engines then compute that model's FP32 graph, unless they were built as `wrong`."""
    library = pytest.importorskip("tensorrt_rtx", reason="needs the [rtx] extra")
    monkeypatch.setitem(sys.modules, "tensorrt", None)

    def install(model):
        state = SimpleNamespace(built=0, plan=b"right")
        graph = interpreter.Interpreter(model.graph("fp32"), torch.device("cpu"))

        def build(*_, **__):
            state.built += 1
            return state.plan

        def network(plan, slab):
            return graph(torch.from_numpy(slab)).numpy() * (0.5 if plan == b"wrong" else 1)

        def output_shape(shape):
            return 1, 1, shape[2] - 2 * model.spec.slabs.margin, *shape[3:]

        monkeypatch.setattr(library, "Runtime", fake_runtime(library, driver, network, output_shape))
        monkeypatch.setattr(tensorrt, "build_engine", build)
        return state

    return install


@pytest.mark.parametrize("config", [DENSE, SENSOR])
def test_double_buffers_give_the_right_mask_and_are_all_freed(config, driver, engines):
    engines(model := tiny_model(config))
    with Segmenter(model) as segmenter:
        for scan in (SCAN, phantom((9, 20, 70))):
            result = segmenter.segment(scan)
            np.testing.assert_array_equal(result.mask, expected_mask(model, scan))
        assert (result.backend, result.device, result.precision) == ("tensorrt", "cuda:0", "fp16")
    assert (driver.live, driver.retained, driver.context_depth) == ({}, 0, 0)


def test_an_engine_is_built_once_for_each_gpu_and_again_if_cut_short(driver, engines, tmp_path):
    state = engines(tiny_model())

    def builds_after_opening():
        Segmenter(tiny_model(), backend="tensorrt").close()
        return state.built

    assert [builds_after_opening(), builds_after_opening()] == [1, 1]
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:-1])
    assert builds_after_opening() == 2
    driver.capability = (8, 9)
    assert builds_after_opening() == 3


@pytest.mark.parametrize("stale", [b"wrong", b"for another GPU"])
def test_a_cached_engine_that_fails_is_rebuilt(stale, driver, engines, monkeypatch):
    state = engines(tiny_model())
    monkeypatch.setattr(tensorrt.CacheEntry, "read", lambda _: stale)
    with Segmenter(tiny_model(), backend="tensorrt") as segmenter:
        np.testing.assert_array_equal(segmenter.segment(SCAN).mask, expected_mask(tiny_model()))
    assert state.built == 1 and not driver.live


def test_a_wrong_engine_is_refused_and_not_cached(driver, engines, tmp_path):
    engines(tiny_model()).plan = b"wrong"
    with pytest.raises(BackendError, match="off the model's reference"):
        Segmenter(tiny_model(), backend="tensorrt")
    assert not driver.live and not list(tmp_path.iterdir())


def test_a_fault_that_tensorrt_only_logs_is_an_error():
    library = pytest.importorskip("tensorrt_rtx", reason="needs the [rtx] extra")
    with (log := log_of(library)).listening(), pytest.raises(BackendError, match="tactic failed"):
        log.receiver.log(library.ILogger.Severity.ERROR, "tactic failed")
        log.check(b"an engine", "build")


@pytest.mark.parametrize(
    ("capability", "device", "cause"),
    [((6, 1), "cuda", "use onnxruntime"), ((7, 5), "cuda", "no 3D convolutions"), ((8, 6), "cuda:1", "no cuda:1")],
)
def test_a_card_that_tensorrt_cannot_use_is_refused(driver, engines, capability, device, cause):
    driver.capability = capability
    with pytest.raises(BackendError, match=cause):
        Segmenter(tiny_model(), backend="tensorrt", device=device)


def test_planes_are_limited_by_memory_and_by_2_to_the_31_elements():
    model = SimpleNamespace(elements_per_pixel=512)
    assert [largest_plane(model, gigabytes * 2**30, 2) for gigabytes in (80, 0.6)] == [512, 320]
    assert largest_plane(SimpleNamespace(elements_per_pixel=2**14), 2**50, 2) == 320
    with pytest.raises(BackendError, match="too little"):
        largest_plane(model, 2**20, 2)


@pytest.fixture
def onnxruntime(driver, monkeypatch):
    """The real CPU build, claiming CUDA as the GPU build does on any machine."""
    library = import_onnxruntime()
    if CUDA in library.get_available_providers():
        pytest.skip("needs the CPU build of onnxruntime")
    session, opened = library.InferenceSession, []

    def on_the_cpu(graph, settings, providers, **options):
        opened.append(graph)
        return session(graph, settings, ["CPUExecutionProvider"], **options)

    monkeypatch.setattr(library, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    monkeypatch.setattr(library, "preload_dlls", create_autospec(library.preload_dlls))
    monkeypatch.setattr(library, "InferenceSession", on_the_cpu)
    return library, session, opened


def test_onnxruntime_falling_back_to_the_cpu_is_an_error(onnxruntime):
    with pytest.raises(BackendError, match="could not start its CUDA"):
        Segmenter(tiny_model(), backend="onnxruntime", device="cuda")


@pytest.mark.parametrize(("capability", "precision"), [((6, 1), "fp32"), ((7, 5), "fp16")])
def test_onnxruntime_binds_its_io_in_the_cards_precision(onnxruntime, driver, monkeypatch, capability, precision):
    (library, session, opened), model, driver.capability = onnxruntime, tiny_model(SENSOR), capability
    allocate, bind = library.OrtValue.ortvalue_from_shape_and_type, library.IOBinding.bind_output
    monkeypatch.setattr(session, "get_providers", lambda _: [CUDA])
    monkeypatch.setattr(
        library.OrtValue, "ortvalue_from_shape_and_type", lambda shape, dtype, *_: allocate(shape, dtype)
    )
    monkeypatch.setattr(library.IOBinding, "bind_output", lambda binding, name, *_: bind(binding, name))
    with Segmenter(model, backend="onnxruntime", device="cuda") as segmenter:
        result = segmenter.segment(SCAN)
    assert result.precision == precision and opened == [model.graph(precision).SerializeToString()]
    assert np.mean(result.mask != expected_mask(model)) < 0.01


def test_torch_replays_one_captured_graph_for_each_shape(monkeypatch):
    model, cpu, captured = tiny_model(SENSOR), torch.device("cpu"), []
    graph, stream = interpreter.Interpreter(model.graph("fp32"), cpu), create_autospec(torch.cuda.Stream, instance=True)
    calls = []

    @contextmanager
    def capture(recording, *, stream, capture_error_mode):
        yield
        source, logits = calls[-1]
        recording.replay.side_effect = lambda: logits.copy_(graph(source))
        captured.append(tuple(source.shape))

    real_graph = torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: create_autospec(real_graph, instance=True))
    for name, fake in {
        "Stream": lambda _: stream,
        "current_stream": id,
        "stream": nullcontext,
        "graph": capture,
    }.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    replayer = torch_backend._Replayer(lambda x: calls.append((x, graph(x))) or calls[-1][1], cpu)
    lanes = [torch_backend._PinnedLane(replayer, cpu) for _ in range(2)]
    mask = segment_scan(SCAN, model.spec, Backend("torch", "cpu", "fp32", lanes)).mask
    np.testing.assert_array_equal(mask, expected_mask(model))
    assert captured == [(1, 1, 6, 40, 32), (1, 1, 5, 40, 32)]


@pytest.mark.parametrize("addend", [None, torch.zeros(1, 8, 4, 4, 4)])
def test_cudnns_fused_calls_get_arguments_that_torch_accepts(addend, monkeypatch):
    """A wrong signature would be a TypeError; a right one gets as far as finding no CPU kernel."""
    x, weight = torch.zeros(1, 8, 4, 4, 4).half(), torch.zeros(8, 8, 3, 3, 3).half()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    with pytest.raises(NotImplementedError, match="cudnn_convolution"):
        interpreter.OPERATORS["Conv"](x, weight, None, addend, pads=[1] * 6, strides=[1] * 3, relu=True)


def test_the_interpreter_fuses_relus_into_convolutions():
    steps = interpreter.Interpreter(tiny_model(replace(DENSE, width=9)).graph("fp16"), torch.device("cpu")).steps
    # Those at depth 2 follow a concatenation of two slices.
    assert [step.operator for step in steps].count("Relu") == 4
