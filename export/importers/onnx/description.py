"""The TOML file that says how an ONNX network is run. docs/importing-monai-onnx.md describes each setting."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from runtime.errors import ModelError
from runtime.model.steps import Intensity


def _tidied(case: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: case(value.strip()) if isinstance(value, str) else value)


_LOWER, _UPPER = _tidied(str.lower), _tidied(str.upper)
_LISTED = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Name = Annotated[str, Field(min_length=1)]
Pair = Annotated[list[float], Field(min_length=2, max_length=2)]
Count = Annotated[int, Field(gt=0, le=4096)]
# What each method needs, and what else it takes.
_METHODS = {
    "window": ({"clip"}, set()),
    "fixed": ({"mean", "std"}, {"clip"}),
    "z-score": (set(), {"nonzero"}),
    "range": (set(), {"percentiles", "nonzero"}),
    "none": (set(), {"clip"}),
}
MODALITIES = {"MRI": "MR", "PET": "PT", "ANY": "any"} | {code: code for code in ("CT", "MR", "PT", "NM", "US")}


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, str_strip_whitespace=True)


class IntensityTable(_Table):
    method: Annotated[Literal["window", "fixed", "z-score", "range", "none"], _LOWER]
    clip: Pair | None = None
    mean: float = 0
    std: Annotated[float, Field(gt=0)] = 1
    nonzero: bool = False
    percentiles: Pair = [0, 100]

    @model_validator(mode="after")
    def _fits_its_method(self) -> Self:
        needs, takes = _METHODS[self.method]
        if missing := needs - self.model_fields_set:
            raise ValueError(f"the method {self.method!r} needs {' and '.join(sorted(missing))}")
        if unused := self.model_fields_set - needs - takes - {"method"}:
            raise ValueError(f"the method {self.method!r} takes no {' or '.join(sorted(unused))}")
        if self.clip and self.clip[0] >= self.clip[1]:
            raise ValueError(f"clip must run from low to high, not {self.clip}")
        return self

    def rule(self) -> Intensity:
        within: Literal["all", "nonzero"] = "nonzero" if self.nonzero else "all"
        if self.method == "z-score":
            return Intensity("z-score", within=within)
        if self.method == "range":
            return Intensity("range", low=0, high=1, within=within, percentiles=tuple(self.percentiles))
        if self.clip is None:
            return Intensity(centre=self.mean, scale=self.std)
        low, high = self.clip
        centre, scale = (low, high - low) if self.method == "window" else (self.mean, self.std)
        return Intensity(low=low, high=high, centre=centre, scale=scale)


class Description(_Table):
    labels: Annotated[list[Name], _LISTED, Field(min_length=1)]
    modality: Annotated[list[Annotated[str, _UPPER]], _LISTED]
    orientation: Annotated[str, _UPPER]
    axes: Annotated[str, _LOWER]
    intensity: Annotated[list[IntensityTable], _LISTED]
    spacing: Annotated[list[Annotated[float, Field(ge=0.01, le=100)]], _LISTED] | None = None
    resize: bool = False
    patch: Annotated[list[Count], _LISTED] | None = None
    pipeline: Annotated[Literal["plain", "nnunet", "monai"], _LOWER] = "plain"
    resampling: Annotated[Literal["nearest", "linear", "cubic"], _LOWER] | None = None
    crop_margin: Annotated[int, Field(ge=0, le=4096)] | None = None
    overlap: Annotated[float, Field(ge=0, le=0.95)] = 0.5
    blending: Annotated[Literal["gaussian", "constant"], _LOWER] = "gaussian"
    mirror: Annotated[str, _LOWER] = ""
    activation: Annotated[Literal["softmax", "sigmoid"], _LOWER] | None = None
    probabilities: bool = False
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    resample_back: Annotated[Literal["scores", "labels"], _LOWER] = "scores"
    keep_largest: bool = False
    values: list[Annotated[int, Field(gt=0, lt=256)]] | None = None
    channels: Annotated[list[Name], _LISTED] | None = None
    name: Name | None = None
    origin: Name | None = None
    licence: Name | None = None

    @field_validator("modality")
    @classmethod
    def _as_dicom_codes(cls, names: list[str]) -> list[str]:
        if not names or set(names) - MODALITIES.keys():
            raise ValueError(f"it must be CT, MR, PT, NM, US or any, not {', '.join(names)!r}")
        return [MODALITIES[name] for name in names]

    @field_validator("axes")
    @classmethod
    def _are_axes(cls, axes: str) -> str:
        spatial = axes[:-1] if axes.endswith("c") else axes.removeprefix("c")
        if len(set(spatial)) != len(spatial) or len(spatial) < 2 or set(spatial) - set("xyz"):
            raise ValueError(
                f"give the input's axes in order, as in zyx, xyz, yx (2D) or zyxc (channels last), not {axes!r}"
            )
        return axes.removeprefix("c")

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        for key, sizes in (("spacing", self.spacing), ("patch", self.patch)):
            if sizes is not None and len(sizes) not in (1, len(self.spatial)):
                raise ValueError(f"{key} has {len(sizes)} numbers, but needs one for each of the axes {self.spatial}")
        if set(self.mirror) - set(self.spatial):
            raise ValueError(f"mirror must be letters among the axes {self.spatial}, not {self.mirror!r}")
        if self.resize and self.spacing:
            raise ValueError("give either spacing or resize, not both")
        if twice := [name for name in self.labels if self.labels.count(name) > 1]:
            raise ValueError(f"labels holds {twice[0]!r} twice")
        return self

    @property
    def spatial(self) -> str:
        return self.axes.removesuffix("c")


def read_description(path: Path) -> Description:
    try:
        return Description.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        # A misspelt setting explains the one that is then missing.
        faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        raise ModelError(f"{path}: {'; '.join(map(_explained, faults[:3]))}") from None
    except ValueError as error:
        raise ModelError(f"{path} is not TOML in UTF-8: {error}") from error


def _explained(fault: Any) -> str:
    keys = [part for part in fault["loc"] if isinstance(part, str)]
    place, message = ".".join(keys), fault["msg"].removeprefix("Value error, ")
    if fault["type"] == "missing":
        return f"{place} is missing"
    if fault["type"] == "model_type":
        return f"{place} must be a table that opens with the line [{place}]"
    if fault["type"] == "extra_forbidden":
        own, other = (IntensityTable, Description) if keys[1:] else (Description, IntensityTable)
        if keys[-1] in other.model_fields:
            return f"{keys[-1]} belongs {'above' if keys[1:] else 'under'} the line [intensity]"
        close = difflib.get_close_matches(keys[-1].lower(), own.model_fields, n=1)
        return f"{place} is not a setting" + (f" (did you mean {close[0]}?)" if close else "")
    if fault["type"] != "value_error":
        message = f"{message[0].lower()}{message[1:]}, but is {fault['input']!r}"
    return f"{place}: {message}" if place else message
