"""What the pipeline asks of a backend."""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from runtime.backends.network import Network, Shape, as_batch, sampled
from runtime.backends.shortlist import Shortlisted
from runtime.caveats import Caveat
from runtime.errors import BackendError, SegmentationError
from runtime.model.file import HALF_TOLERANCE, relative_error
from runtime.support.cpu import usable_memory

Compute = Callable[[np.ndarray], np.ndarray]
MAX_PLANE = 512
MAX_TENSOR_ELEMENTS = 2**31 - 1
CPU_MEMORY_BYTES = 8 * 2**30
# Tensors of the largest size that are alive at once, with a convolution's workspace: an estimate.
LIVE_TENSORS = 5
NOT_FINITE = "the network returned NaN or infinity, so no mask was made"


class AbsentError(BackendError):
    """The backend's library or hardware is not here, which is no fault."""


class BuildError(BackendError):
    """Compiling the graph for a GPU failed, and would take as long to fail again."""


class _Lease:
    """Unwinds `resources` on `release`, or once neither the backend nor any of its lanes is referred to."""

    def __init__(self, resources: ExitStack) -> None:
        self.release = weakref.finalize(self, resources.close)
        self.release.atexit = False  # The driver may be gone by then, or be a forked parent's.


class Lane(ABC):
    """The buffers of one slab in flight. While one lane computes, the pipeline fills another."""

    lease: _Lease
    # Whether `wait` returns a PyTorch tensor that is still on the GPU.
    keeps_output = False

    @abstractmethod
    def input(self, shape: Shape) -> np.ndarray:
        """The C-contiguous float32 buffer to fill: [channels, depth, height, width], or the last three for one."""

    @abstractmethod
    def start(self) -> None:
        """Begin computing what was filled in."""

    @abstractmethod
    def wait(self) -> np.ndarray:
        """The graph's float32 output [channels, slices, height, width], valid until the next `input`.

        An imported network's has its channels last, and may be uint16: the bits of bf16 values, which NumPy lacks.
        """

    def rest(self) -> None:  # noqa: B027
        """Hand back working memory, where it can be taken again on the next `start`."""

    def run(self, slab: np.ndarray) -> np.ndarray:
        """A copy of the output, as float32."""
        return self._copied(self._output_for(slab))

    def sample(self, slab: np.ndarray) -> np.ndarray:
        """The same, but only the values that a large reference holds."""
        return self._copied(sampled(self._output_for(slab)))

    def _output_for(self, slab: np.ndarray) -> np.ndarray:
        self.input(slab.shape)[...] = slab
        self.start()
        return self.wait()

    def _copied(self, output: np.ndarray) -> np.ndarray:
        return (output.astype(np.uint32) << 16).view(np.float32) if output.dtype == np.uint16 else output.copy()


class BlockingLane(Lane):
    """A lane over a function from [1, channels, depth, height, width] to [1, channels, slices, height, width]."""

    def __init__(self, compute: Compute) -> None:
        self._compute = compute
        self._slab = np.empty(0, np.float32)

    def input(self, shape: Shape) -> np.ndarray:
        if self._slab.shape != shape:
            self._slab = np.empty(shape, np.float32)
        return self._slab

    def start(self) -> None:
        """The work is done in `wait`."""

    def wait(self) -> np.ndarray:
        return np.ascontiguousarray(self._compute(self._slab.reshape(as_batch(self._slab.shape)))[0])


class Backend:
    """Runs a model's graph on slabs whose planes are at most `max_plane` voxels a side, for one caller at a time.

    `resources` is unwound on `close`, or when it is garbage. It must not refer to the lanes.
    """

    def __init__(
        self,
        name: str,
        device: str,
        precision: str,
        lanes: Sequence[Lane],
        max_plane: int = MAX_PLANE,
        resources: ExitStack | None = None,
    ) -> None:
        self.name, self.device, self.precision = name, device, precision
        self.lanes, self.max_plane = list(lanes), max_plane
        self.warnings: list[Caveat] = []  # They go on each result that it makes.
        self._lease = _Lease(resources or ExitStack())
        for lane in self.lanes if resources else ():
            lane.lease = self._lease

    def rest(self) -> None:
        """Only while no lane is computing."""
        for lane in self.lanes:
            lane.rest()

    def close(self) -> None:
        self._lease.release()
        self.lanes.clear()

    def verified(self, network: Network) -> "Backend":
        """Itself, if every lane reproduces the model's stored reference. Otherwise it closes and raises."""
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            probe, expected = network.reference()
            error = max(_error_of(lane, network, probe, expected) for lane in self.lanes)
            if error > 2 * HALF_TOLERANCE:  # Its sums may be in FP16 too, unlike the export's.
                raise BackendError(f"its output is {error:.1%} off the model's reference, so it is refused")
            on_failure.pop_all()
        return self


def _error_of(lane: Lane, network: Network, probe: np.ndarray, expected: np.ndarray) -> float:
    if isinstance(network, Shortlisted):
        return network.error_of(lane.run(probe), expected)
    return relative_error(lane.sample(probe) if expected.ndim == 1 else lane.run(probe), expected)


def largest_plane(network: Network, memory_bytes: int, bytes_per_element: int) -> int:
    """The side of the largest square plane that fits in this memory, in steps that keep cache keys stable."""
    elements = min(MAX_TENSOR_ELEMENTS, memory_bytes / (LIVE_TENSORS * bytes_per_element))
    side = math.isqrt(int(elements / network.elements_per_pixel)) // 64 * 64
    if not side:
        raise BackendError(f"{memory_bytes >> 20} MiB of free memory is too little for this model")
    return min(side, MAX_PLANE)


def largest_cpu_plane(network: Network, bytes_per_element: int = 4) -> int:
    """A quarter of a small machine's or container's memory is left for the scan and the libraries."""
    return largest_plane(network, min(CPU_MEMORY_BYTES, usable_memory() * 3 // 4), bytes_per_element)


@contextmanager
def blamed_on(backend: str) -> Iterator[None]:
    """The libraries share no base class of errors."""
    try:
        yield
    except SegmentationError:
        raise
    except Exception as error:
        raise BackendError(f"{backend} failed: {error}") from error
