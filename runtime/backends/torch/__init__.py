"""The model's graph on PyTorch: cuDNN in FP16 with CUDA graphs, or FP32 on the CPU."""

import math
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from runtime.backends.base import CPU_MEMORY_BYTES, Backend, BlockingLane, Lane, largest_plane
from runtime.backends.network import Network, Shape, as_batch
from runtime.backends.torch.interpreter import Interpreter
from runtime.errors import BackendError
from runtime.model.file import Precision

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
        source.copy_(slab.view(source.shape))
        graph.replay()
        return logits[0]

    def _capture(self, shape: Shape) -> None:
        self.stream.synchronize()
        if len(self.graphs) == KEPT_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        source, graph = torch.zeros(as_batch(shape), device=self._device), torch.cuda.CUDAGraph()
        with torch.backends.cudnn.flags(enabled=True, benchmark=True):
            self._interpreter(source)  # cuDNN chooses its kernels now, which it cannot do during capture.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                logits = self._interpreter(source)
        self.graphs[shape] = graph, source, logits


class _PinnedLane(Lane):
    def __init__(self, replayer: _Replayer, device: torch.device) -> None:
        self._replayer, self._copies = replayer, torch.cuda.Stream(device)
        self._host_in, self._host_out = _Buffer(None), _Buffer(None)
        self._device_in, self._device_out = _Buffer(device), _Buffer(device)

    def input(self, shape: Shape) -> np.ndarray:
        self._slab = self._host_in.shaped(shape)
        return self._slab.numpy()

    def start(self) -> None:
        compute, slab = self._replayer.stream, self._device_in.shaped(self._slab.shape)
        with torch.cuda.stream(self._copies):
            slab.copy_(self._slab, non_blocking=True)
        compute.wait_stream(self._copies)
        with torch.cuda.stream(compute):
            result = self._replayer(slab)
            logits = self._device_out.shaped(result.shape).copy_(result)
        self._copies.wait_stream(compute)
        with torch.cuda.stream(self._copies):
            self._logits = self._host_out.shaped(logits.shape).copy_(logits, non_blocking=True)

    def wait(self) -> np.ndarray:
        self._copies.synchronize()
        return self._logits.numpy()


class _Buffer:
    """Floats on a device, or pinned in the host's memory. It grows to the largest shape that it is asked for."""

    def __init__(self, device: torch.device | None) -> None:
        self._device, self._floats = device, torch.empty(0)

    def shaped(self, shape: Shape) -> Tensor:
        if (size := math.prod(shape)) > len(self._floats):
            floats = torch.empty(size, dtype=torch.float32, device=self._device or "cpu")
            self._floats = floats if self._device else floats.pin_memory()
        return self._floats[:size].view(shape)


def open_backend(network: Network, gpu: int | None, threads: int | None, full_precision: bool) -> Backend:
    if gpu is None:
        return _open_on_cpu(network, threads)
    if gpu >= torch.cuda.device_count():
        raise BackendError(
            f"there is no cuda:{gpu}; PyTorch {torch.__version__} sees {torch.cuda.device_count()} GPU(s)"
        )
    device = torch.device("cuda", gpu)
    precision: Precision = (
        "fp16" if torch.cuda.get_device_capability(device) >= (7, 0) and not full_precision else "fp32"
    )
    side = largest_plane(network, torch.cuda.mem_get_info(device)[0] // KEPT_GRAPHS, 2 if precision == "fp16" else 4)
    replayer = _Replayer(Interpreter(network.graph(precision), device), device)
    lanes = [_PinnedLane(replayer, device) for _ in range(2)]
    resources = ExitStack()
    resources.callback(replayer.graphs.clear)
    return Backend("torch", str(device), precision, lanes, side, resources).verified(network)


def _open_on_cpu(network: Network, threads: int | None) -> Backend:
    interpreter = Interpreter(network.graph("fp32"), torch.device("cpu"))

    def compute(slab: np.ndarray) -> np.ndarray:
        hosts = torch.get_num_threads()
        torch.set_num_threads(threads or hosts)
        try:
            return interpreter(torch.from_numpy(slab)).numpy()
        finally:
            torch.set_num_threads(hosts)

    return Backend("torch", "cpu", "fp32", [BlockingLane(compute)], largest_plane(network, CPU_MEMORY_BYTES, 4))
