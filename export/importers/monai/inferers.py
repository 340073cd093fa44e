"""A bundle's inferer as our sliding window. Each function's keywords and defaults are its inferer's."""

from typing import Any

from export.importers.monai.config import Component
from export.importers.monai.translation import listed, per_axis, translate
from runtime.errors import ModelError
from runtime.model.checks import require
from runtime.model.patches import MONAI_LEAST_WEIGHT, Window
from runtime.model.steps import Normalise, Resample, Step

_PADDINGS: dict[str, Any] = {"constant": "constant", "replicate": "edge", "reflect": "reflect", "circular": "wrap"}


def window_of(inferer: Any, steps: list[Step]) -> tuple[Window, int | None]:
    """The window, and the axis across which a 2D network takes its slices."""
    name = inferer.name if isinstance(inferer, Component) else type(inferer).__name__ if inferer else "SimpleInferer"
    if isinstance(inferer, Component) and name in ("SlidingWindowInferer", "SlidingWindowInfererAdapt"):
        return translate(inferer, _sliding), None
    if isinstance(inferer, Component) and name == "SliceInferer":
        arguments = dict(inferer.arguments)
        flat, size = arguments.pop("spatial_dim", 0), listed(arguments.get("roi_size"))
        require(len(size) == 2, "SliceInferer needs a roi_size of two numbers")
        arguments["roi_size"] = [*size[:flat], 1, *size[flat:]]
        return translate(Component("SlidingWindowInferer", arguments), _sliding), flat
    if name != "SimpleInferer":
        raise ModelError(f"the inferer {name} cannot be imported")
    last = [step for step in steps if not isinstance(step, Normalise)][-1]
    if not isinstance(last, Resample) or not all(last.size):
        raise ModelError(
            "SimpleInferer runs each scan whole, at its own size, but an imported network has one size:"
            " it needs a SlidingWindowInferer, or Resized as the last spatial transform"
        )
    return _sliding(last.size), None


def _sliding(
    roi_size: Any,
    overlap: Any = 0.25,
    mode: str = "constant",
    sigma_scale: Any = 0.125,
    padding_mode: str = "constant",
    cval: float = 0.0,
) -> Window:
    size = per_axis(roi_size)
    require(
        all(count and count > 0 for count in size), f"roi_size {roi_size} follows each scan's size, but must be fixed"
    )
    require(mode in ("constant", "gaussian") and padding_mode in _PADDINGS, f"unknown mode {mode} or {padding_mode}")
    # Whole voxels, since the window's own rounding forgives an error in the last digit and MONAI's does not.
    steps = (max(int(count * (1 - share)), 1) / count for count, share in zip(size, per_axis(overlap), strict=True))
    return Window(
        size=tuple(map(int, size)),
        step=tuple(steps),
        spread="fixed",
        sigma=per_axis(sigma_scale) if mode == "gaussian" else None,
        symmetric=True,
        floor=MONAI_LEAST_WEIGHT,
        padding=_PADDINGS[padding_mode],
        pad_value=cval,
    )
