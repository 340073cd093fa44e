"""From a cell's blended outputs to labels, and to probabilities where those are asked for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from runtime.model.patches import Part
from runtime.model.spec import ModelSpec
from runtime.pipeline.kernels.blend import choose_between
from runtime.pipeline.patches.layout import Cell
from runtime.pipeline.patches.volumes import Stored

# FP16 has this many steps before they start to grow with the value.
FAINT_QUANTA = 2**10


class Painting(NamedTuple):
    """What a `part` finds is written over `labels`, and into `probabilities` by mask value. Both lie like its grid."""

    spec: ModelSpec
    part: Part
    head: np.ndarray | None
    labels: np.ndarray
    probabilities: Mapping[int, np.ndarray]


class Painter:
    """Its arithmetic is written for NumPy and PyTorch alike, so that a GPU's painter shares it."""

    _library: Any = np

    def __init__(self, painting: Painting) -> None:
        spec, part, head, self._labels, self._probabilities = painting
        self._part = part
        self._head = [] if head is None else [self._array(head[:, :-1].T), self._array(head[:, -1])]
        self._values = self._array(np.array([*part.values, 0], np.uint8))  # The last is for no class at all.
        threshold = spec.logit_threshold if part.interpolate == "logits" else spec.threshold
        self._threshold = threshold if part.activation == "sigmoid" else np.nan

    def __call__(self, cell: Cell, scores: Any, total: Any) -> None:
        window = self._part.window
        if self._head:
            # A product for each row is small enough for BLAS to start no threads of its own.
            scores = scores @ self._head[0]
            scores += self._head[1]
        # Each fold is rounded apart, which cannot be repeated on their mean, and mostly cancels.
        if window.quantum and self._part.folds == 1:
            self._round_faint(scores, total, unit=window.quantum * 2 ** len(window.mirror))
        if self._part.interpolate == "probabilities":
            scores = self._activated(scores)
        targets = tuple(span.targets for span in cell)
        if self._probabilities:
            self._write_probabilities(self._on_targets(cell, scores), targets)
        self._write_labels(cell, scores, self._labels[targets])

    def _array(self, values: np.ndarray) -> Any:
        return np.ascontiguousarray(values)

    def _on_host(self, values: Any) -> np.ndarray:
        return np.asarray(values)

    def _on_targets(self, cell: Cell, scores: Any) -> Any:
        taps, planes = [span.taps for span in cell], np.ascontiguousarray(np.moveaxis(scores, 3, 0))
        return np.stack([Stored(plane).sample(taps) for plane in planes], axis=3)

    def _write_labels(self, cell: Cell, scores: Any, target: np.ndarray) -> None:
        winners = self._winners(scores)
        if winners.min() == winners.max() and not self._values[winners[0, 0, 0]]:
            return
        chosen = np.empty(target.shape, np.int16)
        choose_between(
            scores, winners, np.float32(self._threshold), *cell[0].taps, *cell[1].taps, *cell[2].taps, chosen
        )
        overlay(self._values[chosen], target)

    def _round_faint(self, scores: Any, total: Any, unit: float) -> None:
        if (is_faint := total < FAINT_QUANTA * unit).any():
            quanta = self._library.round(total[is_faint] / unit)[:, None]
            scores[is_faint] = self._library.round(scores[is_faint] * quanta) / quanta

    def _winners(self, scores: Any) -> Any:
        if self._part.activation == "softmax":
            return scores.argmax(axis=3)
        classes = scores.shape[3]
        winners = self._library.full_like(scores[..., 0], classes, dtype=self._library.int64)
        for number in range(classes):
            winners[scores[..., number] > self._threshold] = number
        return winners

    def _activated(self, logits: Any) -> Any:
        if self._part.activated:
            return logits
        if self._part.activation == "sigmoid":
            return 0.5 + 0.5 * self._library.tanh(logits / 2)
        powers = self._library.exp(logits - self._library.amax(logits, axis=3, keepdims=True))
        return powers / powers.sum(axis=3, keepdims=True)

    def _write_probabilities(self, values: Any, targets: tuple[slice, ...]) -> None:
        if self._part.interpolate == "logits":
            values = self._activated(values)
        for number, value in enumerate(self._part.values):
            if value in self._probabilities:
                target = self._probabilities[value][targets]
                np.maximum(target, self._on_host(values[..., number]), out=target)


def overlay(found: np.ndarray, target: np.ndarray) -> None:
    np.copyto(target, found, where=found > 0)
