"""Every setting of a training run, and the TOML files that hold them."""

import tomllib
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, TypeAdapter, ValidationError

from export.errors import TrainingError
from export.labelled.dataset import Dataset
from export.networks import NetworkConfig
from export.networks.sensor3d import Recurrence
from runtime.model.spec import Channel, CleanUp, ModelSpec, Normalisation, Slabs
from train.augment import Augmentation
from train.contrasts import Synthesis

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
    other_normalisations: tuple[Normalisation, ...] = ()
    arch: str = "unet3d"
    width: int = 8
    batch_norm: bool = True
    recurrence: Recurrence = "bidirectional"
    context_mm: float | None = None
    plane_size: int | None = None
    ends_inside: bool = False
    threshold: float | None = None
    clean_up: CleanUp | None = None
    loss: Literal["dice_and_cross_entropy", "cross_entropy", "weighted_dice"] = "dice_and_cross_entropy"
    optimiser: Literal["muon", "adam"] = "muon"
    learning_rate: float = 0.004
    relative_steps: bool = False
    decay: float | None = None
    steps: int | None = None
    minutes: float | None = None
    denoising_share: float = 0
    norm_frozen_from: float = 0.85
    validate_every: int = 1000
    patience: int | None = None
    validation_share: float = 0.1
    folds: int | None = None
    fold: int = 0
    foreground_share: float = 0.6
    lookalike_share: float = 0
    size_weighting: float = 0.5
    extra_share: float = 0
    no_organ_share: float = 0
    half_scale_share: float = 0
    synthesis: Synthesis | None = None
    phantom_share: float = 0
    augmentation: Augmentation = field(default_factory=Augmentation)
    seed: int = 0

    def __post_init__(self) -> None:
        multiple = self.slabs.plane_multiple
        if any(size < 1 or size % multiple for size in self.patch):
            raise TrainingError(f"the patch's sides must be multiples of {multiple}, not {self.patch}")
        for name in ("batch", "steps", "minutes", "validate_every", "learning_rate", "patience"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise TrainingError(f"{name} must be positive, not {value}")
        shares = {name: value for name, value in asdict(self).items() if name.endswith("_share")}
        shares["extra_share plus no_organ_share"] = self.extra_share + self.no_organ_share
        for name, value in shares.items():
            if not 0 <= value < 1:
                raise TrainingError(f"{name} must be at least 0 and under 1, not {value}")
        for name in ("norm_frozen_from", "size_weighting"):
            if not 0 <= getattr(self, name) <= 1:
                raise TrainingError(f"{name} must be from 0 to 1, not {getattr(self, name)}")
        if min(self.seed, self.decay or 0, *asdict(self.augmentation).values()) < 0:
            raise TrainingError("seed, decay and the augmentation's strengths cannot be negative")
        if self.synthesis and not (0 <= self.synthesis.share <= 1 and self.normalisation.method == "percentile"):
            raise TrainingError("synthesis needs a share from 0 to 1, and the percentile normalisation")
        if self.other_normalisations and (self.synthesis or self.phantom_share or self.no_organ_share):
            raise TrainingError("synthesis, phantom_share and --no-organ are for data with one channel")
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
    def normalisations(self) -> tuple[Normalisation, ...]:
        """For each channel."""
        return self.normalisation, *self.other_normalisations

    @property
    def slabs(self) -> Slabs:
        return replace(self.network(1).slabs(self.keep, self.context_mm), ends_inside=self.ends_inside)

    def network(self, classes: int) -> NetworkConfig:
        return NetworkConfig(
            arch=self.arch,
            width=self.width,
            depth=self.depth,
            classes=classes,
            batch_norm=self.batch_norm,
            recurrence=self.recurrence,
            channels=len(self.normalisations),
        )

    def spec(self, labels: tuple[str, ...], modality: str) -> ModelSpec:
        x, y, z = (mm or None for mm in self.spacing)
        return ModelSpec(
            name=self.name,
            labels=labels,
            modality=modality,
            spacing=(x, y, z),
            normalisation=self.normalisation,
            slabs=self.slabs,
            plane_size=self.plane_size,
            threshold=0.5 if self.threshold is None else self.threshold,
            clean_up=self.clean_up or CleanUp(),
        )

    def spec_for(self, dataset: Dataset) -> ModelSpec:
        if len(self.normalisations) != len(dataset.modalities):
            raise TrainingError(
                f"the data has {len(dataset.modalities)} channel(s), but the recipe's normalisation and"
                f" other_normalisations are for {len(self.normalisations)}"
            )
        channels = tuple(map(Channel, dataset.channels, dataset.modalities, self.normalisations))
        return replace(self.spec(tuple(dataset.labels.values()), dataset.modality), channels=channels)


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
