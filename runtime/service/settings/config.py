"""The whole configuration: a TOML file, with the command line's options laid over it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from runtime.batch.rules import SeriesRules
from runtime.errors import SegmentationError
from runtime.model.file import Model
from runtime.service.settings.sections import Count, Destination, Dicom, Http, LocalPath, Positive, Section
from runtime.support import software

_BREAK_PATIENCE = 5


def _name_or_path(model: str, info: ValidationInfo) -> str:
    return model if model in Model.shipped() else str((info.context or Path.cwd()) / Path(model).expanduser())


_ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
NotNegative = Annotated[float, Field(ge=0, le=1e12)]


class Rule(Section):
    """The series of a study that a model runs on. Its `modalities` are the model's own unless they are given."""

    model: str
    series: Literal["best", "all"] = "best"
    modalities: Annotated[tuple[str, ...], _ONE_OR_MORE] = ()
    descriptions: Annotated[tuple[str, ...], _ONE_OR_MORE] = ()
    not_descriptions: Annotated[tuple[str, ...], _ONE_OR_MORE] = ()
    min_thickness: Positive | None = None
    max_thickness: Positive | None = None

    def series_rules(self, model_modality: str) -> SeriesRules:
        return SeriesRules(
            modalities=self.modalities or [name for name in ("CT", "MR") if name == model_modality],
            descriptions=self.descriptions,
            not_descriptions=self.not_descriptions,
            min_thickness=self.min_thickness,
            max_thickness=self.max_thickness,
            best_of_study=self.series == "best",
        )


class Config(Section):
    spool: LocalPath = Field(default_factory=lambda: platformdirs.user_data_path(software.NAME, False) / "spool")
    models: Annotated[tuple[Annotated[str, AfterValidator(_name_or_path)], ...], Field(min_length=1), _ONE_OR_MORE] = (
        Field(default_factory=lambda: tuple(Model.shipped()))
    )
    backend: str = "auto"
    device: str = "auto"
    threads: Count | None = None
    precision: Literal["auto", "fp32"] = "auto"
    workers: Annotated[int, Field(ge=1, le=64)] = 1

    settle_seconds: Positive = 30
    settle_after_break_seconds: Positive | None = None
    max_job_seconds: Positive = 3600
    max_retry_seconds: Positive = 30
    max_queue: Count = 1000
    min_free_mb: NotNegative = 1024
    keep_hours: NotNegative = 24
    keep_unsent_hours: NotNegative = 168
    show_patients: bool = False

    dicom: Dicom = Dicom()
    http: Http = Http()
    rules: tuple[Rule, ...] = Field(default=(), alias="rule")
    destinations: tuple[Destination, ...] = Field(default=(), alias="destination")

    @model_validator(mode="after")
    def _check_destinations(self) -> Self:
        names = [destination.name for destination in self.destinations]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"the destination {repeated[0]} is given twice")
        if any(
            destination.dicom and destination.dicom.address == self.dicom.listen for destination in self.destinations
        ):
            raise ValueError(f"{self.dicom.listen} is the service's own address, so it cannot be a destination")
        return self

    @property
    def patience(self) -> float:
        """The seconds that a study waits for a sender whose transfer broke off."""
        return self.settle_after_break_seconds or _BREAK_PATIENCE * self.settle_seconds


def load_config(path: Path | None, options: Mapping[str, Any]) -> Config:
    """`options` have the file's layout. Paths in the file count from its own folder."""
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig")) if path else {}
    except OSError as error:
        raise SegmentationError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise SegmentationError(f"{path} is not TOML in UTF-8: {error}") from error
    for name, value in options.items():
        both_tables = isinstance(value, dict) and isinstance(tables.get(name), dict)
        tables[name] = tables[name] | value if both_tables else value
    try:
        return Config.model_validate(tables, context=path.absolute().parent if path else None)
    except ValidationError as error:
        raise SegmentationError(f"{f'{path}: ' if path else ''}{_first_fault(error)}") from None


def _first_fault(error: ValidationError) -> str:
    fault = error.errors()[0]
    place = "".join(f" {part + 1}" if isinstance(part, int) else f".{part}" for part in fault["loc"]).lstrip(".")
    if fault["type"] == "extra_forbidden":
        return f"{place} is not a setting"
    if fault["type"] == "tuple_type":
        return f"{place} must be a list; a rule or a destination opens with double brackets, as in [[rule]]"
    return ": ".join(filter(None, (place, fault["msg"].removeprefix("Value error, "))))
