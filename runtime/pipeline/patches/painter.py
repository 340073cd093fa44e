"""From a cell's blended outputs to labels, and to probabilities where those are asked for."""

from collections.abc import Mapping

import numpy as np

from runtime.model.patches import Part
from runtime.model.spec import ModelSpec
from runtime.pipeline.kernels.blend import choose_between
from runtime.pipeline.patches.blender import Cell
from runtime.pipeline.patches.volumes import Stored

# FP16 has this many steps before they start to grow with the value.
FAINT_QUANTA = 2**10


class Painter:
    """Writes what it finds over `labels`, and into `probabilities` by mask value. Both lie like the network's grid."""

    def __init__(
        self,
        spec: ModelSpec,
        part: Part,
        *,
        head: np.ndarray | None,
        labels: np.ndarray,
        probabilities: Mapping[int, np.ndarray],
    ) -> None:
        self._part, self._labels, self._probabilities = part, labels, probabilities
        self._head = None if head is None else (np.ascontiguousarray(head[:, :-1].T), head[:, -1].copy())
        self._values = np.array([*part.values, 0], np.uint8)  # The last is for no class at all.
        threshold = spec.logit_threshold if part.interpolate == "logits" else spec.threshold
        self._threshold = np.float32(threshold if part.activation == "sigmoid" else np.nan)

    def __call__(self, cell: Cell, scores: np.ndarray, total: np.ndarray) -> None:
        if self._head:
            # A product for each row is small enough for BLAS to start no threads of its own.
            scores = scores @ self._head[0]
            scores += self._head[1]
        # Each fold is rounded apart, which cannot be repeated on their mean, and mostly cancels.
        if self._part.window.quantum and self._part.folds == 1:
            self._round_faint(scores, total)
        if self._part.interpolate == "probabilities":
            scores = self._activated(scores)
        targets = tuple(span.targets for span in cell)
        if self._probabilities:
            self._write_probabilities(cell, scores, targets)
        winners, target = self._winners(scores), self._labels[targets]
        if winners.min() == winners.max() and not self._values[winners[0, 0, 0]]:
            return
        chosen = np.empty(target.shape, np.int16)
        choose_between(scores, winners, self._threshold, *cell[0].taps, *cell[1].taps, *cell[2].taps, chosen)
        found = self._values[chosen]
        np.copyto(target, found, where=found > 0)

    def _round_faint(self, scores: np.ndarray, total: np.ndarray) -> None:
        window = self._part.window
        unit = window.quantum * 2 ** len(window.mirror)
        if (is_faint := total < FAINT_QUANTA * unit).any():
            quanta = np.rint(total[is_faint] / unit)[:, None]
            scores[is_faint] = np.rint(scores[is_faint] * quanta) / quanta

    def _winners(self, scores: np.ndarray) -> np.ndarray:
        if self._part.activation == "softmax":
            return scores.argmax(axis=3)
        classes = scores.shape[3]
        winners = np.full(scores.shape[:3], classes, np.intp)
        for number in range(classes):
            winners[scores[..., number] > self._threshold] = number
        return winners

    def _activated(self, logits: np.ndarray) -> np.ndarray:
        if self._part.activated:
            return logits
        if self._part.activation == "sigmoid":
            return 0.5 + 0.5 * np.tanh(logits / 2)
        powers = np.exp(logits - logits.max(axis=3, keepdims=True))
        return powers / powers.sum(axis=3, keepdims=True)

    def _write_probabilities(self, cell: Cell, scores: np.ndarray, targets: tuple[slice, ...]) -> None:
        taps = [span.taps for span in cell]
        planes = np.ascontiguousarray(np.moveaxis(scores, 3, 0))
        values = np.stack([Stored(plane).sample(taps) for plane in planes], axis=3)
        if self._part.interpolate == "logits":
            values = self._activated(values)
        for number, value in enumerate(self._part.values):
            if value in self._probabilities:
                target = self._probabilities[value][targets]
                np.maximum(target, values[..., number], out=target)
