"""Buffer, stream, cache and fall-back logic of the GPU backends, without a GPU."""

import functools
import gc
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch

from runtime import BackendError, Segmenter, backends
from runtime.backends import cuda, tensorrt
from runtime.backends.base import Backend, largest_plane
from runtime.backends.ensemble import Ensemble
from runtime.backends.onnxruntime import CUDA, import_onnxruntime
from runtime.backends.tensorrt.engine import log_of
from runtime.backends.torch import interpreter, lanes
from runtime.pipeline.run import segment_scan
from tests.fake_cuda import FakeDriver, fake_runtime
from tests.graphs import patch_network, small_nnunet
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
        state = SimpleNamespace(built=0, plan=b"right", configs=[])
        graph = interpreter.Interpreter(model.graph("fp32"), torch.device("cpu"))

        def build(*_, precision, **__):
            state.precision = precision
            state.built += 1
            return state.plan

        def network(plan, slab):
            return graph(torch.from_numpy(slab)).numpy() * (0.5 if plan == b"wrong" else 1)

        def output_shape(shape):
            return graph(torch.zeros(shape)).shape

        names = [ends[0].name for ends in (model.graph("fp32").graph.input, model.graph("fp32").graph.output)]
        runtime = fake_runtime(library, driver, network, functools.cache(output_shape), names, state.configs)

        monkeypatch.setattr(library, "Runtime", runtime)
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
    (cached,) = tmp_path.glob("*.engine")
    cached.write_bytes(cached.read_bytes()[:-1])
    assert builds_after_opening() == 2
    driver.capability = (8, 9)
    assert builds_after_opening() == 3


@pytest.mark.parametrize("stale", [b"wrong", b"for another GPU"])
def test_a_cached_engine_that_fails_is_rebuilt(stale, driver, engines, monkeypatch):
    state = engines(tiny_model())
    monkeypatch.setattr(
        tensorrt.CacheEntry, "read", lambda entry, **_: stale if entry.path.suffix == ".engine" else None
    )
    with Segmenter(tiny_model(), backend="tensorrt") as segmenter:
        np.testing.assert_array_equal(segmenter.segment(SCAN).mask, expected_mask(tiny_model()))
    assert state.built == 1 and not driver.live


def test_a_wrong_engine_is_refused_and_not_cached(driver, engines, tmp_path):
    engines(tiny_model()).plan = b"wrong"
    with pytest.raises(BackendError, match="off the model's reference"):
        Segmenter(tiny_model(), backend="tensorrt")
    assert not driver.live and [path.suffix for path in tmp_path.iterdir()] == [".failure"]


def test_a_logged_error_fails_a_run_but_not_a_build_or_another_thread():
    library = pytest.importorskip("tensorrt_rtx", reason="needs the [rtx] extra")
    log, severity = log_of(library), library.ILogger.Severity
    with log.listening(), ThreadPoolExecutor(1) as other:
        log.receiver.log(severity.ERROR, "skipping tactic")
        assert log.check(b"an engine", "build", may_skip_tactics=True)
        assert other.submit(log.check, True, "run").result(timeout=30)
        with pytest.raises(BackendError, match="skipping tactic"):
            log.check(True, "run")
        log.receiver.log(severity.INTERNAL_ERROR, "assertion")
        with pytest.raises(BackendError, match="assertion"):
            log.check(b"an engine", "build", may_skip_tactics=True)


def test_auto_warns_of_a_broken_gpu_and_does_not_build_again_until_asked(driver, engines):
    state = engines(tiny_model())
    state.plan = b"wrong"
    for _ in range(2):
        result = Segmenter(tiny_model()).segment(SCAN)
        (warning,) = [warning for warning in result.warnings if warning.code == "backend_broken"]
        assert "tensorrt on cuda" in warning and "off the model's reference" in warning
        assert (result.device, state.built) == ("cpu", 1)
    state.plan = b"right"
    Segmenter(tiny_model(), backend="tensorrt").close()
    assert (Segmenter(tiny_model()).backend, state.built) == ("tensorrt", 2)


def test_an_unclosed_segmenter_frees_the_card(driver, engines):
    engines(tiny_model())
    Segmenter(tiny_model()).segment(SCAN)
    gc.collect()
    assert (driver.live, driver.retained) == ({}, 0)


def test_a_fixed_graph_gets_its_own_buffers_and_keeps_its_best_kernels(driver, engines):
    state = engines(network := patch_network())
    for _ in range(2):
        lane = backends.open_backend(network, "tensorrt", precision="fp32").lanes[1]  # It outlives its backend.
        np.testing.assert_allclose(lane.run(network.probe), network.expected, atol=1e-4)
    first, second = (config.create_runtime_cache().deserialize.call_args_list for config in state.configs)
    assert not first and second[0].args == (b"kernels",) and state.precision == "fp32"
    assert state.configs[0].dynamic_shapes_kernel_specialization_strategy.name == "EAGER"


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_a_real_engine_builds_for_a_fixed_graph(precision):
    library = pytest.importorskip("tensorrt_rtx", reason="needs the [rtx] extra")
    assert len(tensorrt.build_engine(library, patch_network(), 512, for_this_gpu=False, precision=precision)) > 1000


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
        opened.append((graph, providers[0][1]))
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
    bind_input, bind_output, run = (
        library.IOBinding.bind_input,
        library.IOBinding.bind_output,
        session.run_with_iobinding,
    )
    shrunk = []

    def run_after_the_upload(self, binding, options):
        driver.cuStreamSynchronize(int(opened[0][1]["user_compute_stream"]))
        with suppress(RuntimeError):  # Where the entry is not set.
            shrunk.append(options.get_run_config_entry("memory.enable_memory_arena_shrinkage"))
        run(self, binding)

    monkeypatch.setattr(session, "get_providers", lambda _: [CUDA])
    monkeypatch.setattr(session, "run_with_iobinding", run_after_the_upload)
    monkeypatch.setattr(library.IOBinding, "bind_input", lambda b, name, _, *rest: bind_input(b, name, "cpu", *rest))
    monkeypatch.setattr(library.IOBinding, "bind_output", lambda binding, name, *_: bind_output(binding, name))
    with Segmenter(model, backend="onnxruntime", device="cuda") as segmenter:
        result = segmenter.segment(SCAN)
    assert result.precision == precision and opened[0][0] == model.graph(precision).SerializeToString()
    assert shrunk == ["gpu:0"] * 2 and not driver.live  # For the reference's plane, and for the scan's.
    assert np.mean(result.mask != expected_mask(model)) < 0.01


@pytest.fixture
def streams(monkeypatch):
    """PyTorch's streams and events, doing nothing, so that its lanes run on the CPU."""
    stream, event = (create_autospec(kind, instance=True) for kind in (torch.cuda.Stream, torch.cuda.Event))
    for name, fake in {"Stream": lambda *_, **__: stream, "Event": lambda: event, "stream": nullcontext}.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(lanes, "stream_of", lambda _: stream)


def test_torch_blends_the_folds_outputs_where_its_lanes_keep_them(streams, monkeypatch):
    model, cpu = small_nnunet(folds=2), torch.device("cpu")
    monkeypatch.setattr(lanes, "MOST_CAPTURED_VALUES", 0)

    def opened(network):
        runner = lanes.Runner(interpreter.Interpreter(network.graph("fp32"), cpu, for_gpu=True), cpu)
        return Backend("torch", "cpu", "fp32", [lanes.KeepingLane(runner) for _ in range(2)]).verified(network)

    mask = segment_scan(SCAN, model.spec, Ensemble(model.networks, opened(model.networks[0]), opened, 1)).mask
    assert len(np.unique(mask)) > 3 and np.mean(mask == expected_mask(model)) > 0.999


def test_torch_captures_only_a_shape_that_recurs(streams, monkeypatch):
    model, cpu, captured = tiny_model(SENSOR), torch.device("cpu"), []
    graph, calls, graphs = interpreter.Interpreter(model.graph("fp32"), cpu), [], []

    @contextmanager
    def capture(recording, *, stream, capture_error_mode):
        yield
        source, logits = calls[-1]
        recording.replay.side_effect = lambda: logits.copy_(graph(source))
        graphs.append(recording)
        captured.append(tuple(source.shape))

    real_graph = torch.cuda.CUDAGraph
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: create_autospec(real_graph, instance=True))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(lanes, "CAPTURE_AFTER_SLABS", 3)
    runner = lanes.Runner(lambda x: calls.append((x, graph(x))) or calls[-1][1], cpu)
    backend = Backend("torch", "cpu", "fp32", [lanes.PinnedLane(runner) for _ in range(2)])
    for scan, expected in ((phantom((5, 20, 20), (1, 1, 4)), []), (SCAN, [(1, 1, 6, 40, 32)])):
        np.testing.assert_array_equal(segment_scan(scan, model.spec, backend).mask, expected_mask(model, scan))
        assert captured == expected
    assert graphs[0].replay.called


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
