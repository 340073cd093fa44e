"""Which slabs, and which tiles of their planes, the network runs on."""

import math
from collections.abc import Callable, Container, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from runtime.errors import BackendError
from runtime.model.spec import Slabs

# Takes a slab's kept slices, and its logits [classes, z, y, x].
Add = Callable[[range, np.ndarray], None]


class Slab(NamedTuple):
    """Slices of the model's grid: `read` go into the network, and `kept` are among those that come out."""

    read: range
    kept: range


class Tile(NamedTuple):
    """Along one axis of a plane: the part that is `read`, and the `kept` part, also as counted `within` the first."""

    read: slice
    kept: slice
    within: slice


def plan_slabs(plan: Slabs, wanted: range, stride: int = 1) -> Iterator[Slab]:
    """Cover the wanted slices once. Strided slabs interleave, and reach beyond the scan at its ends."""
    # A slice's value can depend on its place in a slab, so a range keeps the whole scan's slab boundaries.
    start = wanted.start if plan.any_depth else wanted.start - wanted.start % (plan.keep * stride)
    for block in range(start, wanted.stop, plan.keep * stride):
        for first in range(block, min(block + stride, wanted.stop)):
            kept = range(first, wanted.stop, stride)[: plan.keep]
            count = len(kept) if plan.any_depth else plan.keep
            yield Slab(range(first - plan.margin * stride, first + (count + plan.margin) * stride, stride), kept)


def plan_probes(plan: Slabs, wanted: range, stride: int) -> Iterator[Slab]:
    """The slabs that give the slices `wanted[::stride]`."""
    return (slab for slab in plan_slabs(plan, wanted, stride) if slab.kept.start in wanted[::stride])


def plan_gaps(plan: Slabs, wanted: range, stride: int, occupied: Container[int]) -> Iterator[Slab]:
    """After the slices `wanted[::stride]` were run: the others, but for gaps between two that are not `occupied`.

    A piece of the mask cannot reach into such a gap, as it would have to cross an empty slice. Only a
    separate piece that is thinner than the gap is lost.
    """

    def is_needed(probe: int) -> bool:
        return probe in occupied or probe + stride in occupied or probe + stride >= wanted.stop

    for needed, group in groupby(wanted[::stride], is_needed):
        if needed and (probes := list(group)):
            span = range(probes[0], min(probes[-1] + stride, wanted.stop))
            yield from (slab for slab in plan_slabs(plan, span, stride) if slab.kept.start not in wanted[::stride])


def shortened(slab: Slab, most: int) -> Iterator[Slab]:
    """For a network that takes any depth: the same slices, from about equal slabs that each keep at most so many."""
    length, context = math.ceil(len(slab.kept) / math.ceil(len(slab.kept) / most)), len(slab.read) - len(slab.kept)
    for start in range(0, len(slab.kept), length):
        yield Slab(slab.read[start : start + length + context], slab.kept[start : start + length])


def moved_inside(slab: Slab, plan: Slabs, size: int) -> Slab:
    """Back from beyond the last of the grid's `size` slices, as far as its first allows."""
    back = max(0, min(plan.keep - len(range(slab.kept.start, size, slab.kept.step)), slab.kept.start // slab.kept.step))
    return Slab(
        range(slab.read.start - back * slab.read.step, slab.read.stop - back * slab.read.step, slab.read.step),
        slab.kept,
    )


def plan_tiles(plan: Slabs, size: int, limit: int) -> list[Tile]:
    """Split `size` voxels into equal tiles of at most `limit`, each kept voxel a halo away from any cut."""
    if size <= limit:
        return [Tile(slice(0, size), slice(0, size), slice(0, size))]
    multiple, halo = plan.plane_multiple, plan.halo
    longest_step = limit - limit % multiple - 2 * halo
    if longest_step <= 0:
        raise BackendError(f"this model cannot be tiled here: planes of at most {limit}x{limit} voxels fit, not {size}")
    count = math.ceil((size - 2 * halo) / longest_step)
    step = math.ceil((size - 2 * halo) / count / multiple) * multiple
    length = step + 2 * halo
    starts = [min(i * step, size - length) for i in range(count)]
    cuts = [0, *(start + halo for start in starts[1:]), size]
    return [
        Tile(slice(start, start + length), slice(low, high), slice(low - start, high - start))
        for start, low, high in zip(starts, cuts, cuts[1:], strict=False)
    ]
