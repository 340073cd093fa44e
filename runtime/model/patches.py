"""How an imported model covers a scan with patches, and turns what its networks return into labels."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from runtime.model.checks import require, require_one_of, whole
from runtime.model.steps import Normalise, Resample, Step, step_from_json, with_tuples

OPPOSITES = ("LR", "PA", "SI")
MAX_NETWORKS = 64
MAX_STEPS = 16
MAX_PATCH_VOXELS = 2**27
MONAI_LEAST_WEIGHT = 1e-3


@dataclass(frozen=True)
class Window:
    """The sliding window. Patches of `size` lie at most `step` of that size apart.

    They are spread `even`ly, as in nnU-Net, or at a `fixed` step with the last one moved back, as in MONAI. Where they
    overlap they are weighted alike, or by a Gaussian whose `sigma` is a share of the size. It peaks on voxel
    `size // 2`, or if `symmetric` in the very middle, and is at least `floor`. A volume that is smaller than a patch
    is padded on both sides, in a mode of `numpy.pad`. Each patch is also run flipped along every set of `mirror` axes.
    Weighted logits are rounded to multiples of `quantum`, as nnU-Net's FP16 sums are along the edges of a scan.
    """

    size: tuple[int, ...]
    step: tuple[float, ...] = (0.5, 0.5, 0.5)
    spread: Literal["even", "fixed"] = "even"
    sigma: tuple[float, ...] | None = (0.125, 0.125, 0.125)
    symmetric: bool = False
    floor: float = 0.0
    padding: Literal["constant", "edge", "reflect", "wrap"] = "constant"
    pad_value: float = 0.0
    mirror: tuple[int, ...] = ()
    quantum: float = 0.0

    def __post_init__(self) -> None:
        is_size = len(self.size) == 3 and whole(*self.size) and 0 < math.prod(self.size) <= MAX_PATCH_VOXELS
        require(is_size, f"a patch has three sizes and at most {MAX_PATCH_VOXELS:,} voxels, not {self.size}")
        require(len(self.step) == 3 and all(0.05 <= s <= 1 for s in self.step), "steps are 0.05 to 1 of a patch")
        require_one_of(self.spread, ("even", "fixed"), "spread of patches")
        require(self.sigma is None or (len(self.sigma) == 3 and min(self.sigma) > 0), "sigmas must be positive")
        require(0 <= self.floor <= 1 and math.isfinite(self.pad_value), "invalid weight floor or padding value")
        require(0 <= self.quantum <= self.floor, "the weights' quantum cannot exceed their floor")
        require_one_of(self.padding, ("constant", "edge", "reflect", "wrap"), "padding")
        require(list(self.mirror) == [a for a in range(3) if a in self.mirror], f"cannot mirror axes {self.mirror}")


@dataclass(frozen=True)
class Part:
    """Networks, one for each of the `folds`, whose logits are averaged. Class `i` has the mask value `values[i]`.

    The `steps` lead to the networks' grid; their scores go back linearly, as logits or as `probabilities`.
    Then the best class wins (`softmax`), or the last one over the model's threshold (`sigmoid`).
    With `features`, the graphs stop that many channels short of a linear head, which runs once after blending.
    Graphs that are `activated` return probabilities, which are blended as they are.
    """

    window: Window
    values: tuple[int, ...]
    steps: tuple[Step, ...] = ()
    activation: Literal["softmax", "sigmoid"] = "softmax"
    interpolate: Literal["logits", "probabilities"] = "logits"
    folds: int = 1
    features: int = 0
    activated: bool = False

    def __post_init__(self) -> None:
        _check_steps(self.steps)
        require(0 < len(self.values) <= 256 and whole(*self.values), "a network has 1 to 256 classes")
        require_one_of(self.activation, ("softmax", "sigmoid"), "activation")
        require_one_of(self.interpolate, ("logits", "probabilities"), "kind of score")
        require(whole(self.folds, self.features) and self.folds, "invalid count of folds or features")
        require(self.folds == 1 or not self.features, "folds have heads of their own, so they cannot share one")
        require(not self.activated or self.interpolate == "probabilities", "an activated network has no logits")

    @property
    def outputs(self) -> int:
        """The channels that each graph returns."""
        return self.features or len(self.values)


@dataclass(frozen=True)
class Patches:
    """The scan is turned to `orientation`, goes through the `steps`, and then through each of the `parts`.

    `orientation`, such as RAS, says towards which sides a file's x, y and z run; the array is then [z, y, x].
    None takes the file's own axes. Later parts overwrite earlier ones where they find anything, and the labels go back
    through these `steps` by nearest neighbour. A grid of over `thirds_above` voxels is run in three lengths.
    Before the labels go back, each group of mask values in `largest_of` keeps only its largest piece.
    """

    parts: tuple[Part, ...]
    orientation: str | None = None
    steps: tuple[Step, ...] = ()
    thirds_above: int | None = None
    largest_of: tuple[tuple[int, ...], ...] = ()

    def __post_init__(self) -> None:
        _check_steps(self.steps)
        require(0 < sum(part.folds for part in self.parts) <= MAX_NETWORKS, f"a model has 1 to {MAX_NETWORKS} networks")
        require(self.thirds_above is None or self.thirds_above > 0, "thirds_above must be positive")
        require(len(self.largest_of) <= 256 and all(whole(*g) for g in self.largest_of), "invalid groups to clean up")
        require(self.steps or not self.largest_of, "without steps there is no grid of the model's to clean up on")
        if self.orientation is not None:
            sides = [sum(letter in pair for letter in self.orientation) for pair in OPPOSITES]
            require(
                len(self.orientation) == 3 and sides == [1, 1, 1],
                f"an orientation is three letters such as RAS or LPS, not {self.orientation!r}",
            )

    @property
    def owners(self) -> list[int]:
        """For each network of the model, the number of its part."""
        return [number for number, part in enumerate(self.parts) for _ in range(part.folds)]

    def check_against(self, values: tuple[int, ...], channels: int) -> None:
        made = {value for part in self.parts for value in part.values}
        require(made - {0} == set(values), "the networks' classes are not the model's labels")
        steps = (*self.steps, *(step for part in self.parts for step in part.steps))
        counts = {len(step.channels) for step in steps if isinstance(step, Normalise)}
        require(counts <= {channels}, f"each normalisation needs a rule for each of the {channels} channel(s)")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Patches":
        def nested(owner: dict[str, Any], **others: Any) -> dict[str, Any]:
            return with_tuples(owner) | {"steps": tuple(map(step_from_json, owner["steps"]))} | others

        parts = [Part(**nested(part, window=Window(**with_tuples(part["window"])))) for part in fields["parts"]]
        return cls(**nested(fields, parts=tuple(parts)))


def _check_steps(steps: tuple[Step, ...]) -> None:
    require(len(steps) <= MAX_STEPS, f"a scan is prepared in at most {MAX_STEPS} steps")
    require(sum(isinstance(step, Resample) for step in steps) <= 1, "a scan is resampled at most once on each level")
