"""Every setting of a training run, and the TOML files that hold them."""

import tomllib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from export.errors import TrainingError
from export.networks import NetworkConfig
from export.networks.sensor3d import Recurrence
from runtime.model.spec import CleanUp, ModelSpec, Normalisation, Slabs
from train.augment import Augmentation

FOLDER = Path(__file__).with_name("recipes")


@dataclass(frozen=True)
class Recipe:
    """docs/training.md describes each setting."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    name: str
    spacing: tuple[float, float, float]
    normalisation: Normalisation
    depth: int
    keep: int
    patch: tuple[int, int]
    batch: int
    arch: str = "unet3d"
    width: int = 8
    batch_norm: bool = True
    recurrence: Recurrence = "bidirectional"
    context_mm: float | None = None
    plane_size: int | None = None
    threshold: float | None = None
    clean_up: CleanUp | None = None
    loss: Literal["dice_and_cross_entropy", "cross_entropy", "weighted_dice"] = "dice_and_cross_entropy"
    optimiser: Literal["muon", "adam"] = "muon"
    learning_rate: float = 0.004
    decay: float | None = None
    steps: int | None = None
    minutes: float | None = None
    denoising_share: float = 0
    validate_every: int = 1000
    patience: int | None = None
    validation_share: float = 0.1
    folds: int | None = None
    fold: int = 0
    foreground_share: float = 0.6
    lookalike_share: float = 0
    augmentation: Augmentation = field(default_factory=Augmentation)
    seed: int = 0

    def __post_init__(self) -> None:
        multiple = self.slabs.plane_multiple
        if any(size < 1 or size % multiple for size in self.patch):
            raise TrainingError(f"the patch's sides must be multiples of {multiple}, not {self.patch}")
        for name in ("batch", "steps", "minutes", "validate_every", "learning_rate", "patience"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise TrainingError(f"{name} must be positive, not {value}")
        for name in ("validation_share", "foreground_share", "lookalike_share", "denoising_share"):
            if not 0 <= getattr(self, name) < 1:
                raise TrainingError(f"{name} must be at least 0 and under 1, not {getattr(self, name)}")
        if min(self.seed, self.decay or 0, *asdict(self.augmentation).values()) < 0:
            raise TrainingError("seed, decay and the augmentation's strengths cannot be negative")
        if self.folds is not None and self.folds < 2:
            raise TrainingError(f"cross-validation needs two or more folds, not {self.folds}")

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Recipe":
        try:
            return TypeAdapter(cls).validate_python(settings)
        except ValidationError as error:
            first = error.errors()[0]
            reason = "no such setting" if first["type"] == "unexpected_keyword_argument" else first["msg"]
            raise TrainingError(f"in the recipe, {'.'.join(map(str, first['loc']))}: {reason}") from error

    @property
    def slabs(self) -> Slabs:
        return self.network(1).slabs(self.keep, self.context_mm)

    def network(self, classes: int) -> NetworkConfig:
        return NetworkConfig(self.arch, self.width, self.depth, classes, self.batch_norm, self.recurrence)

    def spec(self, labels: tuple[str, ...], modality: str) -> ModelSpec:
        x, y, z = (mm or None for mm in self.spacing)
        return ModelSpec(
            self.name,
            labels,
            modality,
            (x, y, z),
            self.normalisation,
            self.slabs,
            self.plane_size,
            0.5 if self.threshold is None else self.threshold,
            self.clean_up or CleanUp(),
        )


def read_settings(name_or_path: str) -> dict[str, Any]:
    """The settings of a packaged recipe, or of a TOML file."""
    packaged = {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}
    path = packaged.get(name_or_path, Path(name_or_path))
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise TrainingError(f"the recipe {name_or_path} is neither a file nor one of {', '.join(packaged)}") from error
    except ValueError as error:
        raise TrainingError(f"the recipe {path} is not UTF-8 TOML: {error}") from error
