"""Feeding the interpreter on a GPU."""

import math
import threading
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from runtime.backends.base import Lane
from runtime.backends.network import Shape, as_batch
from runtime.backends.torch.interpreter import Interpreter

# Capturing costs about as much as launching this many slabs' kernels one by one: an estimate.
CAPTURE_AFTER_SLABS = 64
COUNTED_SHAPES = 32
# A capture starts by waiting for the whole device, which would abort any other that is under way.
_capturing = threading.Lock()


class Runner:
    """Runs slabs on one stream. The kernels of a shape that keeps recurring are captured, and then replayed at once."""

    def __init__(self, interpreter: Interpreter, device: torch.device) -> None:
        self._interpreter = interpreter
        self.stream = torch.cuda.Stream(device)
        self.stream.wait_stream(torch.cuda.current_stream(device))  # The weights were uploaded there.
        self._runs = Counter[Shape]()
        self._captured: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, slab: Tensor) -> Tensor:
        """Call with `stream` current. The next call may overwrite the result."""
        if (shape := tuple(slab.shape)) in self._captured:
            graph, source, output = self._captured[shape]
            source.copy_(slab)
            graph.replay()
            return output
        output = self._interpreter(slab)  # Before a capture, this also has cuDNN choose its kernels on this thread.
        if len(self._runs) > COUNTED_SHAPES:
            self._runs.clear()
        self._runs[shape] += 1
        if self._runs[shape] >= CAPTURE_AFTER_SLABS:
            self._capture(slab.clone())
        return output

    def _capture(self, source: Tensor) -> None:
        self.forget()  # Each graph holds the memory of all its tensors.
        graph = torch.cuda.CUDAGraph()
        with _capturing, torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            output = self._interpreter(source)
        self._captured[tuple(source.shape)] = graph, source, output

    def forget(self) -> None:
        self.stream.synchronize()
        self._captured.clear()
        self._runs.clear()


class PinnedLane(Lane):
    """Copies on a stream of its own, and takes turns with the other lanes on the runner's."""

    def __init__(self, runner: Runner, device: torch.device) -> None:
        self._runner, self._copies = runner, torch.cuda.Stream(device)
        self._host_in, self._host_out = _Buffer(None), _Buffer(None)
        self._device_in, self._device_out = _Buffer(device), _Buffer(device)

    def input(self, shape: Shape) -> np.ndarray:
        self._slab = self._host_in.shaped(as_batch(shape))
        return self._slab.numpy().reshape(shape)

    @torch.inference_mode()
    def start(self) -> None:
        compute = self._runner.stream
        with torch.cuda.stream(self._copies):
            slab = self._device_in.shaped(self._slab.shape).copy_(self._slab, non_blocking=True)
        compute.wait_stream(self._copies)
        with torch.cuda.stream(compute):
            result = self._runner(slab)[0]
            output = self._device_out.shaped(result.shape).copy_(result)
        self._copies.wait_stream(compute)
        with torch.cuda.stream(self._copies):
            self._output = self._host_out.shaped(output.shape).copy_(output, non_blocking=True)

    def wait(self) -> np.ndarray:
        self._copies.synchronize()
        return self._output.numpy()


class _Buffer:
    """Floats on a device, or pinned in the host's memory. It grows to the largest shape that it is asked for."""

    def __init__(self, device: torch.device | None) -> None:
        self._device, self._floats = device, torch.empty(0)

    def shaped(self, shape: Shape) -> Tensor:
        if (size := math.prod(shape)) > len(self._floats):
            floats = torch.empty(size, dtype=torch.float32, device=self._device or "cpu")
            self._floats = floats if self._device else floats.pin_memory()
        return self._floats[:size].view(shape)
