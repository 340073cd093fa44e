"""One block of memory for all of a network's tensors, and the threads that work on it."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

import numpy as np

from runtime.backends.numba.vectors import LANES

# Several for each thread, as cores differ in speed.
SHARES_PER_THREAD = 8


@dataclass(eq=False)
class Buffer:
    """`channels` floats for each voxel of a `size`. It is needed from the `first` operation to the `last`."""

    size: tuple[int, ...]
    channels: int
    first: int = -1
    last: int = -1
    offset: int = 0

    @property
    def width(self) -> int:
        return self.channels + -self.channels % LANES

    @property
    def floats(self) -> int:
        return math.prod(self.size) * self.width


def place(buffers: Sequence[Buffer]) -> int:
    """Give each the lowest offset that is free while it is needed, largest first. Returns the floats for all."""
    placed: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.floats):
        rivals = [other for other in placed if other.first <= buffer.last and buffer.first <= other.last]
        for other in sorted(rivals, key=lambda other: other.offset):
            if other.offset < buffer.offset + buffer.floats:
                buffer.offset = max(buffer.offset, other.offset + other.floats)
        placed.append(buffer)
    return max(buffer.offset + buffer.floats for buffer in buffers)


def aligned(floats: int) -> np.ndarray:
    """Zeros that start on a cache line, so that no vector straddles two."""
    memory = np.zeros(floats + LANES, np.float32)
    return memory[-memory.ctypes.data // 4 % LANES :][:floats]


class Workspace:
    def __init__(self, floats: int, threads: int) -> None:
        self._floats, self._threads, self._pool = floats, threads, ThreadPoolExecutor(threads, "slabseg")
        self._memory: np.ndarray | None = None

    def flat(self, buffer: Buffer | None) -> np.ndarray:
        """Empty for None."""
        if self._memory is None:
            self._memory = aligned(self._floats)
        return self._memory[buffer.offset :][: buffer.floats] if buffer else self._memory[:0]

    def shaped(self, buffer: Buffer) -> np.ndarray:
        return self.flat(buffer).reshape(*buffer.size, buffer.width)

    def share_out(self, count: int, work: Callable[[int, int, int], object], unit: int = 1) -> None:
        """Call `work(thread, start, stop)` over `range(count)`, in multiples of `unit` where there are enough."""
        step = math.ceil(count / (self._threads * SHARES_PER_THREAD))
        step = min(step + -step % unit, math.ceil(count / self._threads))
        starts = itertools.count(0, step)

        def take_shares(thread: int) -> None:
            while (start := next(starts)) < count:
                work(thread, start, min(start + step, count))

        tasks = [self._pool.submit(take_shares, thread) for thread in range(self._threads)]
        try:
            for task in tasks:
                task.result()
        finally:  # After Ctrl-C, nothing may still be writing when the next patch starts.
            wait(tasks)

    def release(self) -> None:
        self._memory = None

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        self.release()
