"""The steps and the sliding window that a description asks for."""

from collections.abc import Sequence
from dataclasses import replace

from export.importers.nnunet.plans import THICK_RATIO
from export.importers.nnunet.trained import QUANTUM
from export.importers.onnx.description import Description
from export.importers.onnx.graph import Layout
from runtime.model.patches import MONAI_LEAST_WEIGHT, Window
from runtime.model.steps import Crop, Intensity, Normalise, Resample, Step, Transpose


def steps_of(description: Description, layout: Layout, rules: Sequence[Intensity]) -> tuple[Step, ...]:
    turn = Transpose(tuple(map("zyx".index, _array_axes(description))))
    resample, margin = _resampling(description, layout), description.crop_margin
    margins = tuple(0 if axis == layout.flat else margin or 0 for axis in range(3))
    if description.pipeline == "nnunet":
        # Its mask of what is non-zero has no holes.
        rules = [replace(rule, within="body") if rule.within == "nonzero" else rule for rule in rules]
        return turn, Crop(margin=margins), Normalise(tuple(rules)), *resample
    crop = [] if margin is None else [Crop(above=0, margin=margins, overhangs=True)]
    return turn, *resample, Normalise(tuple(rules)), *crop


def window_of(description: Description, layout: Layout, *, activated: bool) -> Window:
    window = Window(
        size=layout.size,
        step=(1 - description.overlap,) * 3,
        mirror=tuple(axis for axis, letter in enumerate(_array_axes(description)) if letter in description.mirror),
    )
    if description.pipeline == "monai":
        window = replace(window, spread="fixed", symmetric=True, floor=MONAI_LEAST_WEIGHT)
    elif description.pipeline == "nnunet" and not activated:
        window = replace(window, floor=QUANTUM, quantum=QUANTUM)
    return window if description.blending == "gaussian" else replace(window, sigma=None)


def _array_axes(description: Description) -> str:
    """The axis that a 2D network lacks comes first."""
    return "".join(set("xyz") - set(description.spatial)) + description.spatial


def _resampling(description: Description, layout: Layout) -> list[Resample]:
    kept, given = (None,) * (3 - len(layout.extent)), description.spacing
    method = description.resampling or ("cubic" if description.pipeline == "nnunet" else "linear")
    if description.resize:
        return [Resample((None, None, None), method=method, size=(*kept, *layout.extent))]
    if not given:
        return []
    step = Resample(
        spacing=(*kept, *given * (len(layout.extent) // len(given))),
        align="origin" if description.pipeline == "monai" else "extent",
        method=method,
        thick_ratio=THICK_RATIO if description.pipeline == "nnunet" else None,
    )
    return [step]
