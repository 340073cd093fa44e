"""The model's graph on PyTorch: cuDNN in FP16 with CUDA graphs, or FP32 on the CPU."""

import math
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from runtime.backends.base import CPU_MEMORY_BYTES, Backend, BlockingLane, Lane, Shape, largest_plane
from runtime.backends.torch.interpreter import Interpreter
from runtime.errors import BackendError
from runtime.model.file import Model, Precision

# A scan has at most two slab shapes that recur: the full one, and a shorter last one.
KEPT_GRAPHS = 2


class _Replayer:
    """Captures the interpreter's kernels once per slab shape, and replays them on one stream."""

    def __init__(self, interpreter: Interpreter, device: torch.device) -> None:
        self._interpreter, self._device = interpreter, device
        self.stream = torch.cuda.Stream(device)
        self.stream.wait_stream(torch.cuda.current_stream(device))  # The weights were uploaded there.
        self.graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, slab: Tensor) -> Tensor:
        """Call with `stream` current. The next call overwrites the result."""
        if (shape := tuple(slab.shape)) not in self.graphs:
            self._capture(shape)
        graph, source, logits = self.graphs[shape] = self.graphs.pop(shape)
        source.copy_(slab)
        graph.replay()
        return logits[0]

    def _capture(self, shape: Shape) -> None:
        self.stream.synchronize()
        if len(self.graphs) == KEPT_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        source, graph = torch.zeros((1, 1, *shape), device=self._device), torch.cuda.CUDAGraph()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            self._interpreter(source)  # cuDNN chooses its kernels now, which it cannot do during capture.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                logits = self._interpreter(source)
        self.graphs[shape] = graph, source, logits


class _PinnedLane(Lane):
    def __init__(self, replayer: _Replayer, device: torch.device, inputs: int, outputs: int) -> None:
        self._replayer, self._copies = replayer, torch.cuda.Stream(device)
        self._host_in, self._host_out = (
            torch.empty(size, dtype=torch.float32).pin_memory() for size in (inputs, outputs)
        )
        self._device_in, self._device_out = self._host_in.to(device), self._host_out.to(device)

    def input(self, shape: Shape) -> np.ndarray:
        self._slab = _front(self._host_in, shape)
        return self._slab.numpy()

    def start(self) -> None:
        compute, slab = self._replayer.stream, _front(self._device_in, self._slab.shape)
        with torch.cuda.stream(self._copies):
            slab.copy_(self._slab, non_blocking=True)
        compute.wait_stream(self._copies)
        with torch.cuda.stream(compute):
            result = self._replayer(slab)
            logits = _front(self._device_out, result.shape).copy_(result)
        self._copies.wait_stream(compute)
        with torch.cuda.stream(self._copies):
            self._logits = _front(self._host_out, logits.shape).copy_(logits, non_blocking=True)

    def wait(self) -> np.ndarray:
        self._copies.synchronize()
        return self._logits.numpy()


def _front(buffer: Tensor, shape: Shape) -> Tensor:
    return buffer[: math.prod(shape)].view(shape)


def open_backend(model: Model, gpu: int | None, threads: int | None, full_precision: bool) -> Backend:
    if gpu is None:
        return _open_on_cpu(model, threads)
    if gpu >= torch.cuda.device_count():
        raise BackendError(
            f"there is no cuda:{gpu}; PyTorch {torch.__version__} sees {torch.cuda.device_count()} GPU(s)"
        )
    device, slabs = torch.device("cuda", gpu), model.spec.slabs
    precision: Precision = (
        "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) and not full_precision else "fp32"
    )
    side = largest_plane(model, torch.cuda.mem_get_info(device)[0] // KEPT_GRAPHS, 2 if precision == "fp16" else 4)
    replayer = _Replayer(Interpreter(model.graph(precision), device), device)
    sizes = slabs.depth * side**2, len(model.spec.labels) * slabs.keep * side**2
    lanes = [_PinnedLane(replayer, device, *sizes) for _ in range(2)]
    resources = ExitStack()
    resources.callback(replayer.graphs.clear)
    return Backend("torch", str(device), precision, lanes, side, resources).verified(model)


def _open_on_cpu(model: Model, threads: int | None) -> Backend:
    interpreter = Interpreter(model.graph("fp32"), torch.device("cpu"))

    def network(slab: np.ndarray) -> np.ndarray:
        hosts = torch.get_num_threads()
        torch.set_num_threads(threads or hosts)
        try:
            return interpreter(torch.from_numpy(slab)).numpy()
        finally:
            torch.set_num_threads(hosts)

    return Backend("torch", "cpu", "fp32", [BlockingLane(network)], largest_plane(model, CPU_MEMORY_BYTES, 4))
