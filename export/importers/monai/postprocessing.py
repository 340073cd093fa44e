"""How a bundle turns scores into a mask. Each handler's keywords and defaults are its transform's."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from scipy.special import expit

from export.importers.monai.config import Component
from export.importers.monai.translation import BOOKKEEPING, apply, listed, transforms_in
from runtime.model.checks import require

MAX_COMBINED_CLASSES = 12
BLURRED_LABELS = (
    "the bundle interpolates its finished labels linearly, which gives fractions, and wrong labels where two meet."
    " This model takes the nearest label, so its mask differs from MONAI's along the edges"
)


class Postprocessing:
    """The classes, taken in this `order`, have the mask `values`. Of sigmoid classes, the last that is found wins."""

    def __init__(
        self,
        transforms: Sequence[Component],
        *,
        classes: int,
        activated: str | None,
        has_background: bool,
        preprocessing: Sequence[Component],
    ) -> None:
        """A network may be `activated` by a softmax or a sigmoid of its own."""
        self._classes, self._has_background, self._preprocessing = classes, has_background, list(preprocessing)
        self.activated = activated
        self.choice: Literal["softmax", "sigmoid"] | None = None
        self.order, self.values, self.threshold = list(range(classes)), list(range(classes)), 0.5
        # Whether what goes back to the scan's grid by linear interpolation is the scores, and of which kind.
        self.interpolated: Literal["logits", "probabilities", "labels"] | None = None
        self.largest_before: list[tuple[int, ...]] = []
        self.largest_after: list[tuple[int, ...]] = []
        self._is_back = self._is_one_hot = False
        handlers: dict[str, Callable[..., None]] = dict.fromkeys((*BOOKKEEPING, "SqueezeDimd"), lambda **_: None) | {
            "SaveImaged": lambda **_: None,
            "Activationsd": self._activate,
            "AsDiscreted": self._choose,
            "Invertd": self._invert,
            "KeepLargestConnectedComponentd": self._keep_largest,
            "Lambdad": self._relabel,
            "MapLabelValued": self._map,
        }
        for transform in transforms:
            apply(transform, handlers, "pred")
        if not self.choice:  # It saves scores, so the mask is ours to choose.
            is_sigmoid = self.activated == "sigmoid" or classes == 1
            self._choose(argmax=not is_sigmoid, threshold=(0.5 if self.activated else 0) if is_sigmoid else None)

    @property
    def overlaps(self) -> bool:
        """Whether the bundle leaves its classes in channels of their own, where they may overlap."""
        return self.choice == "sigmoid" and self._is_one_hot and len(set(self.values) - {0}) > 1

    def _activate(self, sigmoid: bool = False, softmax: bool = False) -> None:
        require(not self.activated and not self.choice, "the scores are already probabilities, or labels")
        self.activated = "sigmoid" if sigmoid else "softmax" if softmax else None

    def _choose(self, argmax: bool = False, to_onehot: int | None = None, threshold: float | None = None) -> None:
        if self.choice:
            is_idle = threshold is None and (not argmax or (self._is_one_hot and self.choice == "softmax"))
            require(is_idle, "labels that are already chosen cannot be chosen again")
            self._is_one_hot = bool(to_onehot) or (self._is_one_hot and not argmax)
        elif argmax:
            require(self._classes > 1 and threshold is None, "argmax needs several classes, and takes no threshold")
            self.choice, self._is_one_hot = "softmax", bool(to_onehot)
        elif self.activated == "softmax":
            require((self._classes, threshold) == (2, 0.5), "a threshold on a softmax needs two classes, and 0.5")
            self.choice, self._is_one_hot = "softmax", True
        else:
            require(threshold is not None and not to_onehot, "it needs argmax or a threshold")
            self.choice, self._is_one_hot = "sigmoid", self._classes > 1
            self.threshold = float(threshold or 0) if self.activated else float(expit(threshold))
            self.values = [number + (not self._has_background or self._classes == 1) for number in self.order]

    def _invert(self, transform: Any, orig_keys: Any = None, nearest_interp: bool = True) -> None:
        is_whole = list(transforms_in(transform)) == self._preprocessing
        require(is_whole and not self._is_back, "it must undo the whole preprocessing, once")
        self._is_back = True
        if not nearest_interp:
            self.interpolated = "labels" if self.choice else "probabilities" if self.activated else "logits"

    def _keep_largest(
        self, applied_labels: Any = None, is_onehot: Any = None, independent: bool = True, connectivity: Any = None
    ) -> None:
        require(self.choice and not self.overlaps, "it can be imported only for labels that cannot overlap")
        require(connectivity in (None, 3), "only pieces that also join at their corners can be imported")
        chosen = self.values if applied_labels is None else listed(applied_labels)
        if applied_labels is not None and (self._is_one_hot or is_onehot):
            chosen = [self.values[number] for number in chosen]
        values = sorted(set(map(int, chosen)) - {0})
        groups = [(value,) for value in values] if independent else [tuple(values)]
        (self.largest_after if self._is_back else self.largest_before).extend(groups)

    def _map(self, orig_labels: Any, target_labels: Any, dtype: Any = None) -> None:
        require(not self._is_one_hot, "it can be imported only for a mask of one channel")
        targets = dict(zip(orig_labels, target_labels, strict=True))
        self._relabel(lambda mask: mask.clone().apply_(lambda value: targets.get(value, value)))

    def _relabel(self, func: Callable[[torch.Tensor], Any]) -> None:
        """The function is tried on all that a voxel can hold, and must amount to a table."""
        require(self.choice, "it can be imported only where it gives chosen labels their values")
        require(not self.largest_before + self.largest_after, "it can be imported only before the clean-up")
        if not self._is_one_hot:
            background, *self.values = _table(func, np.array([[0, *self.values]]))
            require(background == 0, "the background must stay 0")
        elif self.choice == "softmax":
            self.values = _table(func, np.eye(self._classes))
        else:
            self._combine(func)
        self._is_one_hot = False

    def _combine(self, func: Callable[[torch.Tensor], Any]) -> None:
        count = self._classes
        require(count <= MAX_COMBINED_CLASSES, f"it can combine at most {MAX_COMBINED_CLASSES} overlapping classes")
        found = np.arange(2**count) >> np.arange(count)[:, None] & 1
        table = np.array(_table(func, found))
        alone = table[2 ** np.arange(count)].tolist()
        remaining, unclaimed, self.order = list(range(count)), np.ones(len(table), bool), []
        while remaining:
            winners = [n for n in remaining if (table[unclaimed & (found[n] > 0)] == alone[n]).all()]
            require(winners and not table[0], "it can be imported only if it ranks the classes, and labels the first")
            self.order.insert(0, winners[0])
            remaining.remove(winners[0])
            unclaimed &= found[winners[0]] == 0
        self.values = [alone[number] for number in self.order]


def _table(func: Callable[[torch.Tensor], Any], cases: np.ndarray) -> list[int]:
    """What it makes of each column of [channels, cases], wherever in a volume that lies."""
    count = cases.shape[1]
    places = np.random.default_rng(0).permutation(count * 12).reshape(count, 3, 4) % count
    results = np.asarray(func(torch.tensor(cases[:, places], dtype=torch.float32)))
    table = np.zeros(count, np.uint8)
    require(results.shape in (places.shape, (1, *places.shape)), "it must return a mask of the same shape")
    table[places] = results.reshape(places.shape)
    require((table[places] == results).all(), "it must give each voxel a label from 0 to 255, by that voxel alone")
    return table.tolist()
