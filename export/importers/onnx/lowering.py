"""Operators that the backends lack, written as ones that they have."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from runtime.errors import ModelError
from runtime.model.patch_graph import Shape


class Writer(Protocol):
    opset: int

    def shape(self, name: str) -> Shape: ...

    def write(self, kind: str, *inputs: str | Sequence[int], **attributes: Any) -> str:
        """Add a node, and return its output. Whole numbers become a constant."""


def _einsum(graph: Writer, *inputs: str, equation: bytes) -> str:
    """A product of two tensors, as attention layers write theirs."""
    given, _, result = equation.decode().replace(" ", "").partition("->")
    terms = given.split(",")
    letters = given.replace(",", "") + result
    is_plain = all(len(set(term)) == len(term) for term in terms) and all(letters.count(n) > 1 for n in letters)
    if len(terms) != 2 or not letters.isalpha() or not is_plain:
        raise ModelError(f"the network uses the Einsum {equation.decode()}, which cannot be imported")
    left, right = terms
    sizes = dict(zip(left + right, graph.shape(inputs[0]) + graph.shape(inputs[1]), strict=True))
    batch, summed = ([n for n in left if n in right and (n in result) == kept] for kept in (True, False))
    rows, columns = [n for n in left if n not in right], [n for n in right if n not in left]

    def matrices(name: str, term: str, *groups: list[str]) -> str:
        turned = graph.write("Transpose", name, perm=[term.index(n) for group in groups for n in group])
        return graph.write("Reshape", turned, [math.prod(sizes[n] for n in group) for group in groups])

    first, second = matrices(inputs[0], left, batch, rows, summed), matrices(inputs[1], right, batch, summed, columns)
    order = batch + rows + columns
    product = graph.write("Reshape", graph.write("MatMul", first, second), [sizes[n] for n in order])
    return graph.write("Transpose", product, perm=[order.index(n) for n in result])


def _log_softmax(graph: Writer, x: str, axis: int = -1) -> str:
    shifted = graph.write("Sub", x, _greatest(graph, x, [axis]))
    total = graph.write("ReduceSum", graph.write("Exp", shifted), [axis])
    return graph.write("Sub", shifted, graph.write("Log", total))


def _greatest(graph: Writer, x: str, axes: Sequence[int]) -> str:
    return graph.write("ReduceMax", x, axes) if graph.opset >= 18 else graph.write("ReduceMax", x, axes=list(axes))


def _depth_to_space(graph: Writer, x: str, blocksize: int, mode: bytes = b"DCR") -> str:
    batch, channels, height, width = graph.shape(x)
    block, is_outer = (blocksize, blocksize), mode == b"DCR"
    split = graph.write("Reshape", x, [batch, *((*block, -1) if is_outer else (-1, *block)), height, width])
    turned = graph.write("Transpose", split, perm=(0, 3, 4, 1, 5, 2) if is_outer else (0, 1, 4, 2, 5, 3))
    return graph.write("Reshape", turned, [batch, channels // blocksize**2, height * blocksize, width * blocksize])


def _sum(graph: Writer, first: str, *others: str) -> str:
    return graph.write("Add", first, _sum(graph, *others)) if others else first


LOWERINGS: dict[str, Callable[..., str]] = {
    "DepthToSpace": _depth_to_space,
    "Einsum": _einsum,
    "GlobalMaxPool": lambda graph, x: _greatest(graph, x, range(2, len(graph.shape(x)))),
    "LogSoftmax": _log_softmax,
    "Sum": _sum,
}
