"""Splits the frames of one series into stacks of parallel slices, each place taken once."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest

import numpy as np

from runtime.caveats import Caveat
from runtime.readers.dicom.frames import PHASE_TAGS, Frame
from runtime.readers.dicom.geometry import heights
from runtime.readers.dicom.identity import frame_of_reference
from runtime.readers.dicom.passes import joined_passes
from runtime.readers.dicom.pixels import stored_frames
from runtime.readers.dicom.tags import integer, text
from runtime.readers.entries import Entry
from runtime.readers.grouping import grouped
from runtime.scan.stacking import SAME_PLACE_MM, is_even, share_plane_grid

_OWN_SPACES = Caveat(
    "frames_of_reference_differ",
    "each slice names a frame of reference of its own: they were taken as one",
)
_JOINED = Caveat("passes_joined", "the scan was taken in passes that overlap at their ends, and these were joined")


@dataclass(frozen=True, eq=False)
class Stack:
    """Frames in order along their normal. `phase` says what sets it apart; `problem`, why it cannot be read.

    `shared` counts the frames that were left out where one pass repeats the end of another.
    """

    frames: list[Frame]
    phase: tuple[str, ...] = ()
    problem: str | None = None
    shared: int = 0
    warnings: tuple[Caveat, ...] = ()


def stacks_of(frames: list[Frame]) -> Iterator[Stack]:
    """In an order that depends on the tags alone. Duplicates are left out."""
    spaces = _spaces(frames)
    has_own_spaces = len(spaces) == len(frames) > 2  # An anonymiser gave each file new UIDs of its own.
    for parallel in _same_grids(frames):
        ordered = [parallel[index] for index in np.argsort(heights(parallel), kind="stable")]
        distinct = [frame for place in _places(ordered) for frame in _distinct(place)]
        if has_own_spaces:
            yield from (replace(stack, warnings=(*stack.warnings, _OWN_SPACES)) for stack in _phases(distinct, ()))
        elif len(spaces) > 1 and len(split := _by_space(distinct)) > 1:
            yield from _each_phase(split, ())
        else:
            yield from _phases(distinct, ())


def _spaces(frames: list[Frame]) -> dict[str, list[Frame]]:
    """Positions can be compared only within one frame of reference. A blank one contradicts none."""
    spaces = grouped(frames, lambda frame: frame_of_reference(frame.instance.tags))
    return spaces if len(spaces.keys() - {""}) > 1 else {"": frames}


def _by_space(frames: list[Frame]) -> dict[str, list[Frame]]:
    """Labelled by a tag that makes the same groups, if there is one, since that tells a user more than a UID."""
    spaces = _spaces(frames)
    groups = set(map(frozenset, spaces.values()))
    for split in (*_splits(frames), _by_turn(_places(frames)) or {}):
        if set(map(frozenset, split.values())) == groups:
            return split
    return {f"frame of reference {number}": spaces[space] for number, space in enumerate(sorted(spaces), 1)}


def _same_grids(frames: list[Frame]) -> Iterator[list[Frame]]:
    exact = grouped(frames, lambda frame: (*frame.shape, *frame.orientation, *frame.pixel_spacing))
    grids = np.array(sorted(exact))
    while len(grids):
        close = share_plane_grid(grids, grids[0])
        yield [frame for grid in grids[close].tolist() for frame in exact[tuple(grid)]]
        grids = grids[~close]


def _places(frames: list[Frame]) -> list[list[Frame]]:
    starts = np.flatnonzero(np.diff(heights(frames)) > SAME_PLACE_MM) + 1
    return [frames[start:stop] for start, stop in pairwise((0, *starts, len(frames)))]


def _distinct(place: list[Frame]) -> list[Frame]:
    """UIDs prove nothing here: a re-export changes them, and an anonymiser may make them all alike."""
    if len(place) == 1:
        return place
    alike = grouped(place, lambda frame: (frame.number, *map(frame.phase, PHASE_TAGS))).values()
    return [
        copies[0] for group in alike for copies in (grouped(group, _content).values() if len(group) > 1 else [group])
    ]


def _content(frame: Frame) -> tuple[float, float, bytes]:
    [(_, decode)] = stored_frames(frame.instance, [frame.index])
    return frame.slope, frame.intercept, hashlib.sha256(decode().data).digest()


def _phases(frames: list[Frame], phase: tuple[str, ...]) -> Iterator[Stack]:
    places = _places(frames)
    repeats = len(places) < len(frames)
    # MR often takes the odd and the even slices of one volume as separate acquisitions.
    if not repeats and text(frames[0].instance.tags, "Modality") != "CT" and is_even(heights(frames)):
        yield Stack(frames, phase)
        return
    if joined := joined_passes(frames):
        yield Stack(joined, phase, shared=len(frames) - len(joined), warnings=(_JOINED,))
        return
    splits = [split for split in _splits(frames) if len(split) > 1]
    split = next((split for split in splits if _overlap(split, 1 if repeats else 2)), None)
    if split is None and repeats:
        split = _by_turn(places) or next((split for split in splits if _separates(split)), None)
    if split is None:
        problem = "some of its positions hold several different slices, and no tag tells them apart"
        yield Stack(frames, phase, problem if repeats else None)
        return
    yield from _each_phase(split, phase)


def _each_phase(split: dict[str, list[Frame]], phase: tuple[str, ...]) -> Iterator[Stack]:
    for label in sorted(split, key=lambda label: (len(label), label)):
        yield from _phases(split[label], (*phase, label))


def _splits(frames: list[Frame]) -> Iterator[dict[str, list[Frame]]]:
    for keyword in PHASE_TAGS:
        values = {frame: frame.phase(keyword) for frame in frames}
        yield {
            f"{keyword} {value[:64] or 'blank'}": group for value, group in grouped(frames, values.__getitem__).items()
        }
    for number, indices in enumerate(zip_longest(*(frame.dimensions for frame in frames)), 1):
        index_of = dict(zip(frames, indices, strict=True))
        yield {f"dimension {number} index {i}": group for i, group in grouped(frames, index_of.__getitem__).items()}
    folders = grouped(frames, _folder)
    yield {f"folder {number}": folders[folder] for number, folder in enumerate(sorted(folders), 1)}


def _folder(frame: Frame) -> str:
    return str(frame.instance.source.path.parent) if isinstance(frame.instance.source, Entry) else ""


def _overlap(split: dict[str, list[Frame]], fewest: int) -> bool:
    """Whether all groups cover one place. Those that follow one another are parts of one volume."""
    if min(map(len, split.values())) < fewest:
        return False
    ends = heights([group[end] for group in split.values() for end in (0, -1)])
    return bool(ends[::2].max() <= ends[1::2].min() + SAME_PLACE_MM)


def _separates(split: dict[str, list[Frame]]) -> bool:
    return all(1 < len(group) == len(_places(group)) for group in split.values())


def _by_turn(places: list[list[Frame]]) -> dict[str, list[Frame]] | None:
    """Where every place was scanned equally often: the first pass over each, the second, and so on."""

    def turn(frame: Frame) -> tuple[int, int, int]:
        tags = frame.instance.tags
        return integer(tags, "AcquisitionNumber"), integer(tags, "InstanceNumber"), frame.index

    count = len(places[0])
    if any(not len(place) == len(set(map(turn, place))) == count for place in places):
        return None
    passes = zip(*(sorted(place, key=turn) for place in places), strict=True)
    return {f"pass {number}": list(frames) for number, frames in enumerate(passes, 1)}
