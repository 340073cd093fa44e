"""Polygons that run along the pixel edges of a slice's regions, so that their area is exactly the mask's."""

from collections.abc import Iterator

import numpy as np


def trace_contours(inside: np.ndarray) -> Iterator[np.ndarray]:
    """One polygon of (x, y) corners for each 4-connected region of `inside[y, x]`. Pixel centres are whole numbers.

    Each hole joins its region's outline through a channel of no width, DICOM's keyhole technique.
    Contours then never overlap, so it does not matter whether a reader combines them by OR or by XOR.
    """
    # The sides of each row's runs come in pairs: a left side, walked upwards, then a right side, walked downwards.
    rows, columns = np.nonzero(np.diff(inside, axis=1, prepend=False, append=False))
    is_left = np.arange(len(rows)) % 2 == 0
    tails, heads = rows + is_left, rows + ~is_left
    # Along each line between two rows, the n-th side to arrive leads on to the n-th side to leave.
    following = np.empty(len(rows), np.intp)
    following[np.lexsort((is_left, columns, heads))] = np.lexsort((is_left, columns, tails))

    for loop in _loops(following.tolist()):
        # Only a hole starts with a right side. Swapping two exits splices it into the loop on its left.
        if not is_left[loop[0]]:
            exits = [loop[0] - 1, loop[-1]]
            following[exits] = following[exits[::-1]]

    for loop in _loops(following.tolist()):
        x = np.repeat(columns[loop], 2)
        y = np.column_stack([tails[loop], heads[loop]]).ravel()
        turns = np.roll(x, 1) != np.roll(x, -1)
        yield np.column_stack([x[turns], y[turns]]) - 0.5


def _loops(following: list[int]) -> Iterator[list[int]]:
    """The cycles of a permutation, each from its lowest member."""
    seen = [False] * len(following)
    for side in range(len(following)):
        loop = []
        while not seen[side]:
            seen[side] = True
            loop.append(side)
            side = following[side]
        if loop:
            yield loop
