"""What a model's right masks look like, as its export measured them. A mask beyond these limits is refused."""

import math
from dataclasses import dataclass
from typing import Any

from runtime.errors import ModelError


@dataclass(frozen=True, kw_only=True)
class LabelLimits:
    """`mean_hu` is the least and greatest mean inside the label, for a CT. A spine is `usually_cut_off` by the view."""

    max_ml: float
    mean_hu: tuple[float, float] | None = None
    usually_cut_off: bool = False

    def __post_init__(self) -> None:
        low, high = self.mean_hu or (0, 1)
        if not (0 < self.max_ml < math.inf and -math.inf < low < high < math.inf):
            raise ModelError("a label's limits must be a positive volume and a range of intensities")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """`shell_mm` bounds how thick the layer around the mask may be in which the network is unsure.

    `removed_share` bounds the part of the network's mask that clean-up takes. `labels` follow the model's.
    A model that marks the wrong organ in a mirrored scan has `one_sided_ml`, the usual volume of the right one.
    """

    shell_mm: float
    removed_share: float
    labels: tuple[LabelLimits, ...]
    one_sided_ml: float | None = None

    def __post_init__(self) -> None:
        if not (0 < self.shell_mm < math.inf and 0 < self.removed_share <= 1 and (self.one_sided_ml or 0) >= 0):
            raise ModelError("a model's limits must be a positive thickness and volume, and a share of up to 1")

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Limits":
        """The inverse of `dataclasses.asdict`."""
        labels = [label | {"mean_hu": label["mean_hu"] and tuple(label["mean_hu"])} for label in fields["labels"]]
        others = {name: value for name, value in fields.items() if name != "labels"}
        return cls(labels=tuple(LabelLimits(**label) for label in labels), **others)


_HEADING = "\n\n## Refusing implausible masks\n\n"


def card_with_limits(card: str, limits: Limits | None, labels: tuple[str, ...]) -> str:
    """The card, ending in a section on these limits instead of any earlier one."""
    if limits is None:
        note = "This model has no limits, so none of its masks is refused as implausible. Check each one."
    else:
        clauses = [
            f"the network is unsure over a layer thicker than {limits.shell_mm:.3g} mm",
            f"clean-up removes over {limits.removed_share:.0%} of it",
            "blank slices hide part of it",
            *["it is doubtful or small, and the scan's mirror image gives a likelier one"] * bool(limits.one_sided_ml),
        ]
        for name, label in zip(labels, limits.labels, strict=True):
            intensity = (
                f", or its mean lies outside {label.mean_hu[0]} to {label.mean_hu[1]} HU" if label.mean_hu else ""
            )
            clauses.append(f"the {name} mask is over {label.max_ml:,g} ml{intensity}")
        note = "A mask is refused if:\n\n" + ";\n".join(f"- {clause}" for clause in clauses) + "."
    return f"{card.partition(_HEADING)[0].rstrip()}{_HEADING}{note}\n"
