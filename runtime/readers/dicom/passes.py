"""A long scan that was taken in several passes, each starting where the last one ended."""

import numpy as np

from runtime.readers.dicom.frames import PHASE_TAGS, Frame
from runtime.readers.dicom.geometry import heights
from runtime.readers.grouping import grouped
from runtime.scan.stacking import SAME_PLACE_MM

_PASS_TAGS = ("AcquisitionNumber", "FrameAcquisitionNumber", "StackID")
_MOST_SHARED = 0.1  # Of the shorter pass, beyond one slice. Passes that share more are phases.


def joined_passes(frames: list[Frame]) -> list[Frame] | None:
    """Of frames in order, all but those that repeat the end of the pass before. None if they are no such passes."""
    passes = list(grouped(frames, lambda frame: tuple(map(frame.phase, _PASS_TAGS))).values())
    if len(passes) < 2 or min(map(len, passes)) < 3:
        return None
    height_of = dict(zip(frames, heights(frames).tolist(), strict=True))
    joined: list[Frame] = []
    for index, own in enumerate(passes):
        levels = np.array([height_of[frame] for frame in own])
        step = np.diff(levels).min()
        if step <= SAME_PLACE_MM:
            return None
        end = height_of[joined[-1]] if joined else -np.inf
        shared = int((levels < end + step / 2).sum()) if levels[0] <= end + SAME_PLACE_MM else 0
        if shared > max(1, _MOST_SHARED * min(len(own), len(passes[index - 1]))):
            return None
        joined += own[shared:]
    if len(joined) == len(frames):
        return None
    others = (keyword for keyword in PHASE_TAGS if keyword not in _PASS_TAGS)
    return None if any(len({frame.phase(keyword) for frame in frames}) > 1 for keyword in others) else joined
