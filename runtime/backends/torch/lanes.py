"""Feeding the interpreter on a GPU."""

import math
import threading
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from runtime.backends.base import Lane
from runtime.backends.network import Shape, as_batch
from runtime.backends.torch.devices import computing_on, stream_of
from runtime.backends.torch.interpreter import Interpreter

# Capturing costs about as much as launching this many slabs' kernels one by one: an estimate.
CAPTURE_AFTER_SLABS = 64
# A larger slab takes longer to compute than to launch, and its graph would only hold memory.
MOST_CAPTURED_VALUES = 2**19
COUNTED_SHAPES = 32
# A capture starts by waiting for the whole device, which would abort any other that is under way.
_capturing = threading.Lock()


class Runner:
    """The kernels of a small shape that keeps recurring are captured, and then replayed at once."""

    def __init__(self, interpreter: Interpreter, device: torch.device) -> None:
        self._interpreter, self.device, self.stream = interpreter, device, stream_of(device)
        self._runs = Counter[Shape]()
        self._captured: dict[Shape, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, slab: Tensor) -> Tensor:
        """Call with `stream` current."""
        if (shape := tuple(slab.shape)) in self._captured:
            graph, source, output = self._captured[shape]
            source.copy_(slab)
            graph.replay()
            return output.clone()
        output = self._interpreter(slab)  # Before a capture, this also has cuDNN choose its kernels on this thread.
        if len(self._runs) > COUNTED_SHAPES:
            self._runs.clear()
        self._runs[shape] += 1
        if self._runs[shape] >= CAPTURE_AFTER_SLABS and slab.numel() <= MOST_CAPTURED_VALUES:
            self._capture(slab.clone())
        return output

    def _capture(self, source: Tensor) -> None:
        self.forget()  # Each graph holds the memory of all its tensors.
        # PyTorch hands its few streams out again and again. None of ours, which other threads use, is of this priority.
        graph, alone = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device, priority=-1)
        with _capturing, torch.cuda.graph(graph, stream=alone, capture_error_mode="thread_local"):
            output = self._interpreter(source)
        self._captured[tuple(source.shape)] = graph, source, output

    def forget(self) -> None:
        self.stream.synchronize()
        self._captured.clear()
        self._runs.clear()


class PinnedLane(Lane):
    """Copies on a stream of its own, and takes turns with the other lanes on the runner's."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._copies, self._done = runner, torch.cuda.Stream(runner.device), torch.cuda.Event()
        self._host_in, self._host_out, self._device_in = _Buffer(None), _Buffer(None), _Buffer(runner.device)
        self._result = torch.empty(0)

    def input(self, shape: Shape) -> np.ndarray:
        self._slab = self._host_in.shaped(as_batch(shape))
        return self._slab.numpy().reshape(shape)

    def start(self) -> None:
        self._compute()
        self._copies.wait_stream(self._runner.stream)
        with torch.inference_mode(), torch.cuda.stream(self._copies):
            self._output = self._host_out.shaped(self._result.shape).copy_(self._result, non_blocking=True)
        self._done.record(self._copies)

    def wait(self) -> np.ndarray:
        self._take_result()
        return self._output.numpy()

    def _compute(self) -> None:
        with torch.inference_mode(), torch.cuda.stream(self._copies):
            slab = self._device_in.shaped(self._slab.shape).copy_(self._slab, non_blocking=True)
        self._runner.stream.wait_stream(self._copies)
        with computing_on(self._runner.device):
            self._result = self._runner(slab)[0]

    def _take_result(self) -> Tensor:
        """It was held until now, so that nothing overwrote it while another stream read it."""
        self._done.synchronize()
        result, self._result = self._result, torch.empty(0)
        return result


class KeepingLane(PinnedLane):
    """Leaves its output on the GPU, where patches are blended."""

    keeps_output = True

    def start(self) -> None:
        self._compute()
        self._done.record(self._runner.stream)

    def wait(self) -> Tensor:  # type: ignore[override]
        return self._take_result()

    def _copied(self, output: Tensor) -> np.ndarray:  # type: ignore[override]
        return output.cpu().numpy()


class _Buffer:
    """Floats on a device, or pinned in the host's memory. It grows to the largest shape that it is asked for."""

    def __init__(self, device: torch.device | None) -> None:
        self._device, self._floats = device, torch.empty(0)

    def shaped(self, shape: Shape) -> Tensor:
        if (size := math.prod(shape)) > len(self._floats):
            floats = torch.empty(size, dtype=torch.float32, device=self._device or "cpu")
            self._floats = floats if self._device else floats.pin_memory()
        return self._floats[:size].view(shape)
