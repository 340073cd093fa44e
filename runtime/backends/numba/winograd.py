"""Winograd's F(4, 3): four outputs of a kernel of three from six products, in place of twelve.

A tile's inputs and the kernel are each taken to their values at six points, multiplied there, and taken back. Along
three axes that is an eighth of the products. The points are 0, ±A, ±B and infinity; with A * B = 1 little is lost to
rounding.
"""

import math

import numpy as np

from runtime.backends.numba.vectors import LANES, constant, inner, load, store

TILE, TAPS, POINTS = 4, 3, 6
A, B = math.sqrt(0.5), math.sqrt(2)


def kernel_to_points() -> np.ndarray:
    """[POINTS, TAPS]"""
    finite = (0, A, -A, B, -B)
    rows = [np.power(p, range(TAPS)) / math.prod(p - other for other in finite if other != p) for p in finite]
    return np.array([*rows, (0, 0, 1)])


@inner
def to_points(source: np.ndarray, origin: int, values: np.ndarray, first: int, stride: int) -> None:
    """For six runs of `stride` floats, which may be replaced in place."""
    a, b, a2, b2, both = constant(A), constant(B), constant(A * A), constant(B * B), constant(A * A + B * B)
    for lane in range(0, stride, LANES):
        read, at = origin + lane, first + lane
        d0, d1, d2 = load(source, read), load(source, read + stride), load(source, read + 2 * stride)
        d3, d4, d5 = load(source, read + 3 * stride), load(source, read + 4 * stride), load(source, read + 5 * stride)
        store(values, at, d0 + d4 - both * d2)
        store(values, at + 5 * stride, d1 + d5 - both * d3)
        even, odd = d4 - b2 * d2, a * (d3 - b2 * d1)
        store(values, at + stride, even + odd)
        store(values, at + 2 * stride, even - odd)
        even, odd = d4 - a2 * d2, b * (d3 - a2 * d1)
        store(values, at + 3 * stride, even + odd)
        store(values, at + 4 * stride, even - odd)


@inner
def from_points(values: np.ndarray, first: int, stride: int) -> None:
    """The outputs replace the first four of the six runs."""
    for at in range(first, first + stride, LANES):
        m1, m2 = load(values, at + stride), load(values, at + 2 * stride)
        m3, m4 = load(values, at + 3 * stride), load(values, at + 4 * stride)
        even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
        store(values, at, load(values, at) + even_a + even_b)
        store(values, at + stride, constant(A) * odd_a + constant(B) * odd_b)
        store(values, at + 2 * stride, constant(A**2) * even_a + constant(B**2) * even_b)
        store(values, at + 3 * stride, load(values, at + 5 * stride) + constant(A**3) * odd_a + constant(B**3) * odd_b)
