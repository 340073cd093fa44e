"""What the pipeline asks of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

Shape = tuple[int, ...]
MAX_PLANE = 512


class Lane(ABC):
    """The buffers of one slab in flight. While one lane computes, the pipeline fills another."""

    @abstractmethod
    def input(self, shape: Shape) -> np.ndarray:
        """The C-contiguous float32 [depth, height, width] buffer to fill."""

    @abstractmethod
    def start(self) -> None:
        """Begin computing what was filled in."""

    @abstractmethod
    def wait(self) -> np.ndarray:
        """The float32 logits [classes, kept slices, height, width], valid until the next `input`."""

    def run(self, slab: np.ndarray) -> np.ndarray:
        self.input(slab.shape)[...] = slab
        self.start()
        return self.wait().copy()


class BlockingLane(Lane):
    """A lane over a function from [1, 1, depth, height, width] to [1, classes, kept slices, height, width]."""

    def __init__(self, network: Callable[[np.ndarray], np.ndarray]) -> None:
        self._network = network
        self._slab = np.empty(0, np.float32)

    def input(self, shape: Shape) -> np.ndarray:
        if self._slab.shape != shape:
            self._slab = np.empty(shape, np.float32)
        return self._slab

    def start(self) -> None:
        """The work is done in `wait`."""

    def wait(self) -> np.ndarray:
        return np.ascontiguousarray(self._network(self._slab[None, None])[0])


class Backend:
    """Runs a model's graph on slabs whose planes are at most `max_plane` voxels a side, for one caller at a time."""

    def __init__(
        self, name: str, device: str, precision: str, lanes: Sequence[Lane], max_plane: int = MAX_PLANE
    ) -> None:
        self.name, self.device, self.precision = name, device, precision
        self.lanes, self.max_plane = list(lanes), max_plane

    def close(self) -> None:
        self.lanes.clear()
