"""26-connected components of a label mask, found over runs of voxels instead of voxels."""

from typing import NamedTuple

import numpy as np

from runtime.pipeline.kernels import kernel

START, STOP, LABEL = range(3)
_BLOCK = 64


class Components(NamedTuple):
    """`runs[row_starts[r]:row_starts[r + 1]]` are the (start, stop, label) runs of row `r = z * height + y`.

    Run `i` belongs to component `owner[i]`. Component `c` has a `label`, a `size` in voxels, and a
    bounding box from `low[c]` to `high[c]`, both included, in (z, y, x).
    """

    runs: np.ndarray
    row_starts: np.ndarray
    owner: np.ndarray
    label: np.ndarray
    size: np.ndarray
    low: np.ndarray
    high: np.ndarray


def find_components(mask: np.ndarray) -> Components:
    """`mask` is a C-contiguous uint8 volume. Voxels are joined only where their labels are equal."""
    depth, height, width = mask.shape
    row_starts = np.zeros(depth * height + 1, np.int64)
    runs = _find_runs(mask.reshape(-1, width), row_starts, np.empty((depth * height + width, 3), np.int32))
    owner = np.arange(len(runs))
    count = _join_runs(runs, row_starts, height, owner)
    (label, size), (low, high) = np.zeros((2, count), np.int64), np.zeros((2, count, 3), np.int64)
    _measure(runs, row_starts, owner, height, label, size, low, high)
    return Components(runs, row_starts, owner, label, size, low, high)


def erase_components(mask: np.ndarray, components: Components, unwanted: np.ndarray) -> None:
    _erase(mask.reshape(-1, mask.shape[2]), components.runs, components.row_starts, components.owner, unwanted)


@kernel
def _is_empty(values: np.ndarray) -> bool:
    seen = np.uint8(0)
    for i in range(len(values)):
        seen = np.uint8(seen | values[i])
    return bool(seen == 0)


@kernel
def _find_runs(rows: np.ndarray, row_starts: np.ndarray, runs: np.ndarray) -> np.ndarray:
    count, width = rows.shape
    for r in range(count):
        total = row_starts[r]
        if not _is_empty(rows[r]):
            if total + width > len(runs):
                runs = np.concatenate((runs, runs))
            total = _append_runs(rows[r], runs, total)
        row_starts[r + 1] = total
    return runs[: row_starts[count]]


@kernel
def _append_runs(row: np.ndarray, runs: np.ndarray, total: int) -> int:
    label = np.uint8(0)
    for block in range(0, len(row), _BLOCK):
        values = row[block : block + _BLOCK]
        changes = np.uint8(0)
        for x in range(len(values)):
            changes = np.uint8(changes | (values[x] ^ label))
        if changes == 0:
            continue
        for x in range(len(values)):
            if values[x] != label:
                if label:
                    runs[total - 1, STOP] = block + x
                label = values[x]
                if label:
                    runs[total, START], runs[total, STOP], runs[total, LABEL] = block + x, len(row), label
                    total += 1
    return total


@kernel
def _join_runs(runs: np.ndarray, row_starts: np.ndarray, height: int, parent: np.ndarray) -> int:
    """Each run starts as its own `parent`, and ends with its component's number there. Returns their count."""
    for row in range(len(row_starts) - 1):
        if row_starts[row] == row_starts[row + 1]:
            continue
        for dz, dy in ((0, -1), (1, -1), (1, 0), (1, 1)):
            other = row - dz * height + dy
            if other < 0 or not 0 <= row % height + dy < height:
                continue
            first, end = row_starts[other], row_starts[other + 1]
            for run in range(row_starts[row], row_starts[row + 1]):
                while first < end and runs[first, STOP] < runs[run, START]:
                    first += 1
                for neighbour in range(first, end):
                    if runs[neighbour, START] > runs[run, STOP]:
                        break
                    if runs[neighbour, LABEL] == runs[run, LABEL]:
                        a, b = run, neighbour
                        while parent[a] != a:
                            parent[a] = parent[parent[a]]
                            a = parent[a]
                        while parent[b] != b:
                            parent[b] = parent[parent[b]]
                            b = parent[b]
                        parent[max(a, b)] = min(a, b)
    # A parent precedes its children, so one pass turns parents into component numbers.
    count = 0
    for run in range(len(runs)):
        if parent[run] == run:
            parent[run] = count
            count += 1
        else:
            parent[run] = parent[parent[run]]
    return count


@kernel
def _measure(
    runs: np.ndarray,
    row_starts: np.ndarray,
    owner: np.ndarray,
    height: int,
    label: np.ndarray,
    size: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> None:
    for row in range(len(row_starts) - 1):
        for run in range(row_starts[row], row_starts[row + 1]):
            c, z, y = owner[run], row // height, row % height
            first, last = runs[run, START], runs[run, STOP] - 1
            if size[c] == 0:
                label[c], low[c, 0], low[c, 1], low[c, 2] = runs[run, LABEL], z, y, first
            size[c] += last - first + 1
            low[c, 1], low[c, 2] = min(low[c, 1], y), min(low[c, 2], first)
            high[c, 0], high[c, 1], high[c, 2] = z, max(high[c, 1], y), max(high[c, 2], last)


@kernel
def _erase(rows: np.ndarray, runs: np.ndarray, row_starts: np.ndarray, owner: np.ndarray, unwanted: np.ndarray) -> None:
    for row in range(len(rows)):
        for run in range(row_starts[row], row_starts[row + 1]):
            if unwanted[owner[run]]:
                for x in range(runs[run, START], runs[run, STOP]):
                    rows[row, x] = 0
