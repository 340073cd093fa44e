"""Feed slabs or patches to a backend and stitch what comes back, keeping every lane busy."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np

from runtime.backends.base import Backend, Lane, blamed_on
from runtime.errors import BackendError, CancelledError
from runtime.pipeline.slabs import (
    Add,
    Slab,
    Tile,
    moved_inside,
    plan_gaps,
    plan_probes,
    plan_slabs,
    plan_tiles,
    shortened,
)
from runtime.pipeline.stitch import Stitcher
from runtime.pipeline.view import ModelView

Progress = Callable[[float], object]
# Longer slabs are no faster on a CPU, and their tensors take hundreds of megabytes.
CPU_SLAB_VOXELS = 50_000
ROUGH_PLANE = 128


class Flag(Protocol):
    """A `threading.Event`, or anything like one."""

    def is_set(self) -> bool: ...


class Timings(dict[str, float]):
    """Seconds that the calling thread spent in each stage."""

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self[name] = self.get(name, 0.0) + time.perf_counter() - start


class Job(NamedTuple):
    """One run of a network: `fill` writes a lane's input, and `take` gets its output."""

    backend: Backend
    fill: Callable[[Lane], None]
    take: Callable[[np.ndarray], None]


def run_jobs(jobs: Iterable[Job], *, timings: Timings, cancel: Flag | None, report: Callable[[int], object]) -> None:
    """Outputs are taken in order, and each is followed by a `report` of how many have been."""
    running: deque[tuple[Lane, Job]] = deque()
    taken = 0

    def collect() -> None:
        nonlocal taken
        lane, job = running.popleft()
        with timings.stage("network"), blamed_on(job.backend.name):
            output = lane.wait()
        with timings.stage("stitch"):
            job.take(output)
        taken += 1
        report(taken)

    try:
        for number, job in enumerate(jobs):
            lanes = job.backend.lanes
            while running and (len(running) == len(lanes) or running[0][1].backend is not job.backend):
                collect()
            if cancel and cancel.is_set():
                raise CancelledError("the segmentation was cancelled")
            lane = lanes[number % len(lanes)]
            with timings.stage("preprocess"):
                job.fill(lane)
            with timings.stage("network"), blamed_on(job.backend.name):
                lane.start()
            running.append((lane, job))
        while running:
            collect()
    finally:
        # After a failure, no lane may still be computing when the next job fills it.
        for lane, _ in running:
            with suppress(Exception):
                lane.wait()


def run_network(
    view: ModelView,
    backend: Backend,
    target: Stitcher,
    *,
    timings: Timings,
    progress: Progress | None = None,
    cancel: Flag | None = None,
    skip_slices: bool = False,
) -> None:
    """With `skip_slices`, a model with strided slabs runs one phase of the stride first, to find the organ."""
    plan, wanted = view.spec.slabs, target.wanted
    stride = plan.stride(view.grid.z.mm)
    run = partial(run_slabs, view, backend, add=target.add, timings=timings, progress=progress, cancel=cancel)
    if skip_slices and stride > 1 and plan.any_depth:
        run(list(plan_probes(plan, wanted, stride)), shares=(0, 1 / stride))
        run(list(plan_gaps(plan, wanted, stride, target.occupied)), shares=(1 / stride, 1))
    else:
        run(list(plan_slabs(plan, wanted, stride)), shares=(0, 1))


def run_slabs(
    view: ModelView,
    backend: Backend,
    slabs: Sequence[Slab],
    *,
    add: Add,
    shares: tuple[float, float],
    timings: Timings,
    progress: Progress | None,
    cancel: Flag | None,
    rough: bool = False,
) -> None:
    """Its `progress` goes from one of the `shares` to the other.

    A `rough` run's tiles are small, and overlap too little to match exactly.
    """
    plan, (_, height, width), side = view.spec.slabs, view.grid.shape, backend.max_plane
    if rough:
        plan, side = replace(plan, halo=plan.plane_multiple), min(side, ROUGH_PLANE)
    if plan.any_depth and backend.device == "cpu":
        slabs = [part for slab in slabs for part in shortened(slab, max(CPU_SLAB_VOXELS // (height * width), 4))]
    if plan.ends_inside and not plan.any_depth:
        slabs = [moved_inside(slab, plan, view.grid.z.size) for slab in slabs]
    tiles = list(product(plan_tiles(plan, height, side), plan_tiles(plan, width, side)))
    channels = len(view.spec.inputs)
    # Only a tiled slab passes through these; any other goes straight to and from the backend's buffers.
    whole_input = np.empty((channels, plan.depth, height, width) if len(tiles) > 1 else 0, np.float32)
    whole_logits = np.empty((len(view.spec.labels), plan.keep, height, width) if len(tiles) > 1 else 0, np.float32)

    def fill(slab: Slab, tile: tuple[Tile, ...], lane: Lane) -> None:
        depth = len(slab.read)
        if len(tiles) == 1:
            view.fill(lane.input((channels, depth, height, width)), slab.read)
            return
        if tile is tiles[0]:
            view.fill(whole_input[:, :depth], slab.read)
        part = whole_input[:, :depth, tile[0].read, tile[1].read]
        lane.input(part.shape)[...] = part

    def take(slab: Slab, tile: tuple[Tile, ...], logits: np.ndarray) -> None:
        expected: tuple[int, ...] = (len(view.spec.labels), len(slab.read) - 2 * plan.margin)
        expected += tuple(part.read.stop - part.read.start for part in tile)
        if logits.shape != expected:
            raise BackendError(f"the network returned logits of shape {logits.shape}, not {expected}")
        if len(tiles) > 1:
            rows, columns = tile
            whole_logits[:, : logits.shape[1], rows.kept, columns.kept] = logits[..., rows.within, columns.within]
            logits = np.ascontiguousarray(whole_logits[:, : logits.shape[1]]) if tile is tiles[-1] else logits
        if tile is tiles[-1]:
            add(slab.kept, np.ascontiguousarray(logits[:, slab.read.index(slab.kept.start) - plan.margin :]))

    def report_whole_slabs(taken: int) -> None:
        (start, end), done = shares, taken // len(tiles)
        if progress and taken % len(tiles) == 0:
            progress(end if done == len(slabs) else start + (end - start) * done / len(slabs))

    jobs = (Job(backend, partial(fill, *piece), partial(take, *piece)) for piece in product(slabs, tiles))
    run_jobs(jobs, timings=timings, cancel=cancel, report=report_whole_slabs)
    if not slabs:
        report_whole_slabs(0)
