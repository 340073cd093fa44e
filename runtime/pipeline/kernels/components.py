"""26-connected components of a label mask, found over runs of voxels, slice by slice as the mask is made."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from runtime.support.compiled import intrinsic, kernel

# A run is voxels of one label along a row. It joins the piece of a run that it touches, or starts a new one.
START, STOP, PIECE = range(3)
# Pieces that turn out to touch share a root. Bounds are (slice, y, x), with both ends included.
PARENT, LABEL, LOW, HIGH, PIECE_FIELDS = 0, 1, 2, 5, 8
ROWS, RUNS, PIECES = range(3)
_BLOCK = 64


class Components(NamedTuple):
    """Component `c` has a `label`, a `size` in voxels, and a box from `low[c]` to `high[c]`, both in, as (z, y, x)."""

    label: np.ndarray
    size: np.ndarray
    low: np.ndarray
    high: np.ndarray


class ComponentFinder:
    """For a C-contiguous uint8 `mask` whose slices become final in order, or `backwards`.

    With `drop_specks`, lone voxels off the mask's faces are erased at once, and only counted by label in `specks`.
    A noisy mask has millions.
    """

    def __init__(self, mask: np.ndarray, backwards: bool = False, *, drop_specks: bool = False) -> None:
        self._mask, self._backwards, self._drop_specks = mask, backwards, drop_specks
        self.specks = np.zeros(256, np.int64)
        depth, height, width = mask.shape
        self._row_starts = np.zeros(depth * height + 1, np.int64)
        self._runs = np.empty((4 * depth * height + width, 3), np.int32)
        self._pieces = np.empty((4096 + width, PIECE_FIELDS), np.int32)
        self._sizes = np.empty(len(self._pieces), np.int64)
        self._edges, self._counts = np.empty(width + 1, np.int32), np.zeros(3, np.int64)

    def advance(self, slices: int) -> None:
        """Take in the mask up to this many slices."""
        slices -= self._drop_specks and slices < len(self._mask)  # To be lone, a voxel must know the next slice.
        rows, width = slices * self._mask.shape[1], self._mask.shape[2]
        while self._counts[ROWS] < rows:
            for table, count in ((self._runs, RUNS), (self._pieces, PIECES), (self._sizes, PIECES)):
                _make_room(table, self._counts[count] + width)
            tables = self._row_starts, self._runs, self._pieces, self._sizes, self._edges, self._counts, self.specks
            _link_rows(self._mask, self._backwards, self._drop_specks, rows, tables)

    def finish(self) -> Components:
        self.advance(len(self._mask))
        pieces = self._pieces[: self._counts[PIECES]]
        self._owner = np.empty(len(pieces), np.int32)
        merged = pieces[: _merge_pieces(pieces, self._sizes, self._owner)]
        low, high = merged[:, LOW:HIGH], merged[:, HIGH:]
        if self._backwards:
            low[:, 0], high[:, 0] = len(self._mask) - 1 - high[:, 0], len(self._mask) - 1 - low[:, 0]
        return Components(merged[:, LABEL].astype(np.uint8), self._sizes[: len(merged)], low, high)

    def outline(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ends and middles of these components' runs: the component of each, and its (z, y, x)."""
        runs, height = self._runs[: self._counts[RUNS]], self._mask.shape[1]
        owners = self._owner[runs[:, PIECE]]
        rows = np.repeat(np.arange(len(self._row_starts) - 1), np.diff(self._row_starts))[chosen := wanted[owners]]
        step, y = np.divmod(rows, height)
        first, last = runs[chosen, START], runs[chosen, STOP] - 1
        z = len(self._mask) - 1 - step if self._backwards else step
        points = [np.column_stack([z, y, x]) for x in (first, (first + last) // 2, last)]
        return np.tile(owners[chosen], len(points)), np.concatenate(points)

    def erase(self, unwanted: np.ndarray) -> None:
        """Zero these of the components that `finish` returned."""
        if unwanted.any():
            _erase(self._mask, self._backwards, self._row_starts, self._runs, unwanted[self._owner])


def _make_room(table: np.ndarray, rows: int) -> None:
    """In place, as a noisy mask's tables are too large to hold twice. No view of them exists before `finish`."""
    if len(table) < rows:
        table.resize((rows + rows // 4, *table.shape[1:]), refcheck=False)


@intrinsic
def _changes(_: Any, address: Any) -> Any:
    """Bit i says whether the byte at `address + i` differs from the one before. Numba cannot spell this otherwise."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        block = ir.VectorType(ir.IntType(8), _BLOCK).as_pointer()
        starts = arguments[0], builder.sub(arguments[0], arguments[0].type(1))
        here, before = (builder.load(builder.inttoptr(start, block), align=1) for start in starts)
        return builder.bitcast(builder.icmp_unsigned("!=", here, before), ir.IntType(_BLOCK))

    return types.int64(types.intp), generate


@intrinsic
def _around(_: Any, address: Any, row: Any, plane: Any) -> Any:
    """The 24 bytes beside this one in the neighbouring rows and slices, or-ed three at a time."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (centre, row_bytes, plane_bytes), three = arguments, ir.IntType(24)
        seen, number = three(0), centre.type
        for dz, dy in filter(any, product((-1, 0, 1), repeat=2)):
            shift = builder.add(builder.mul(plane_bytes, number(dz)), builder.mul(row_bytes, number(dy)))
            start = builder.sub(builder.add(centre, shift), number(1))
            seen = builder.or_(seen, builder.load(builder.inttoptr(start, three.as_pointer()), align=1))
        return builder.zext(seen, number)

    return types.intp(types.intp, types.intp, types.intp), generate


@intrinsic
def _lowest_bit(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, arguments: builder.cttz(arguments[0], ir.IntType(1)(1))


@kernel
def _link_rows(
    mask: np.ndarray,
    backwards: bool,
    drop_specks: bool,
    until: int,
    tables: tuple[np.ndarray, ...],
) -> None:
    """Go on to row `until`, or stop where a table might overflow. Calls that pass arrays would double its time."""
    row_starts, runs, pieces, sizes, edges, counts, specks = tables
    depth, height, width = mask.shape
    row, run_count, piece_count = counts[ROWS], counts[RUNS], counts[PIECES]
    while row < until and run_count + width <= len(runs) and piece_count + width <= len(pieces):
        step, y = row // height, row % height
        z = depth - 1 - step if backwards else step

        # Where the label changes along the row. Whole blocks are compared at once, the last one overlapping.
        edges[0], edge_count, x = 0, 1, 1
        address = np.intp(mask.ctypes.data) + (z * height + y) * width
        while x < width and width > _BLOCK:
            start = min(x, width - _BLOCK)
            bits = _changes(address + start) & (-1 << (x - start))
            while bits:
                edges[edge_count] = start + _lowest_bit(bits)
                edge_count, bits = edge_count + 1, bits & (bits - 1)
            x += _BLOCK
        while x < width:
            edges[edge_count] = x
            edge_count, x = edge_count + (mask[z, y, x] != mask[z, y, x - 1]), x + 1
        edges[edge_count] = width

        first_run = run_count
        may_drop = drop_specks and 0 < z < depth - 1 and 0 < y < height - 1
        for edge in range(edge_count):
            at, stop = edges[edge], edges[edge + 1]
            if mask[z, y, at] == 0:
                continue
            if may_drop and stop == at + 1 and 0 < at < width - 1 and _around(address + at, width, height * width) == 0:
                specks[mask[z, y, at]] += 1
                mask[z, y, at] = 0
            else:
                runs[run_count, START], runs[run_count, STOP], runs[run_count, PIECE] = at, stop, -1
                run_count += 1
        row += 1
        row_starts[row] = run_count
        if run_count == first_run:
            continue

        for dz, dy in ((0, -1), (1, -1), (1, 0), (1, 1)):
            if step < dz or not 0 <= y + dy < height:
                continue
            other = (step - dz) * height + y + dy
            first, end = row_starts[other], row_starts[other + 1]
            for run in range(first_run, run_count):
                while first < end and runs[first, STOP] < runs[run, START]:
                    first += 1
                for neighbour in range(first, end):
                    if runs[neighbour, START] > runs[run, STOP]:
                        break
                    a, b = runs[run, PIECE], runs[neighbour, PIECE]
                    if a == b or pieces[b, LABEL] != mask[z, y, runs[run, START]]:
                        continue
                    while pieces[b, PARENT] != b:
                        pieces[b, PARENT] = pieces[pieces[b, PARENT], PARENT]
                        b = pieces[b, PARENT]
                    a = b if a < 0 else a
                    while pieces[a, PARENT] != a:
                        a = pieces[a, PARENT]
                    pieces[max(a, b), PARENT] = runs[run, PIECE] = runs[neighbour, PIECE] = min(a, b)

        for run in range(first_run, run_count):
            piece, left, right = runs[run, PIECE], runs[run, START], runs[run, STOP] - 1
            if piece < 0:
                piece = runs[run, PIECE] = pieces[piece_count, PARENT] = piece_count
                pieces[piece, LABEL], sizes[piece], pieces[piece, LOW] = mask[z, y, left], 0, step
                pieces[piece, LOW + 1] = pieces[piece, HIGH + 1] = y
                pieces[piece, LOW + 2] = pieces[piece, HIGH + 2] = left
                piece_count += 1
            sizes[piece] += right - left + 1
            pieces[piece, HIGH] = step
            pieces[piece, LOW + 1] = min(pieces[piece, LOW + 1], y)
            pieces[piece, LOW + 2] = min(pieces[piece, LOW + 2], left)
            pieces[piece, HIGH + 1] = max(pieces[piece, HIGH + 1], y)
            pieces[piece, HIGH + 2] = max(pieces[piece, HIGH + 2], right)
    counts[ROWS], counts[RUNS], counts[PIECES] = row, run_count, piece_count


@kernel
def _merge_pieces(pieces: np.ndarray, sizes: np.ndarray, owner: np.ndarray) -> int:
    """Sum pieces into components, which replace the first rows. A parent precedes its children, so one pass does."""
    count = 0
    for piece in range(len(pieces)):
        if pieces[piece, PARENT] == piece:
            owner[piece], sizes[count] = count, sizes[piece]
            for field in range(LABEL, PIECE_FIELDS):
                pieces[count, field] = pieces[piece, field]
            count += 1
            continue
        component = owner[piece] = owner[pieces[piece, PARENT]]
        sizes[component] += sizes[piece]
        for axis in range(3):
            pieces[component, LOW + axis] = min(pieces[component, LOW + axis], pieces[piece, LOW + axis])
            pieces[component, HIGH + axis] = max(pieces[component, HIGH + axis], pieces[piece, HIGH + axis])
    return count


@kernel
def _erase(mask: np.ndarray, backwards: bool, row_starts: np.ndarray, runs: np.ndarray, unwanted: np.ndarray) -> None:
    depth, height, _ = mask.shape
    for step in range(depth):
        z = depth - 1 - step if backwards else step
        for y in range(height):
            for run in range(row_starts[step * height + y], row_starts[step * height + y + 1]):
                if unwanted[runs[run, PIECE]]:
                    for x in range(runs[run, START], runs[run, STOP]):
                        mask[z, y, x] = 0
