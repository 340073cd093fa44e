"""What is remembered of a result: enough for the table, and to bring the result back from its mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from runtime.caveats import Caveat, code_of
from runtime.model.file import Model
from runtime.result import Result
from runtime.scan import Scan
from runtime.segmentation import Organ, Origin
from runtime.support import software
from runtime.support.memory import zeros


class Measured(NamedTuple):
    """One label."""

    value: int
    name: str
    model: str
    ml: float
    mean: float | None = None
    cut_off: bool | None = None
    removed_voxels: int = 0
    removed_components: int = 0


class Maker(NamedTuple):
    """One model."""

    name: str
    sha256: str = ""
    precision: str = ""


@dataclass(frozen=True, kw_only=True)
class Measures:
    organs: Sequence[Measured]
    models: Sequence[Maker]
    version: str
    backend: str = ""
    device: str = ""
    spacing: Sequence[float] = ()
    warnings: Sequence[Caveat] = ()
    reasons: Sequence[Caveat] = ()
    doubt: float | None = None

    @classmethod
    def of(cls, result: Result) -> Self:
        volumes, means = result.volumes_ml, result.mean_intensities
        organs = [
            Measured(
                value=organ.value,
                name=organ.name,
                model=organ.model,
                ml=volumes[organ.name],
                mean=means[organ.name],
                cut_off=bool(organ.cut_off),
                removed_voxels=organ.removed_voxels,
                removed_components=organ.removed_components,
            )
            for organ in result.organs
        ]
        return cls(
            organs=organs,
            models=[Maker(origin.spec.name, origin.sha256, origin.precision) for origin in result.models],
            version=software.VERSION,
            backend=result.backend,
            device=result.device,
            spacing=result.scan.spacing,
            warnings=[Caveat(code_of(warning), warning) for warning in result.warnings],
            reasons=result.reasons,
            doubt=None if result.doubt is None else float(result.doubt),
        )

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        kinds = {"organs": Measured, "models": Maker, "warnings": Caveat, "reasons": Caveat}
        lists: dict[str, Any] = {name: [kind(*item) for item in stored[name]] for name, kind in kinds.items()}
        return cls(**stored | lists)

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"warnings": with_codes(self.warnings), "reasons": with_codes(self.reasons)}

    def restore(self, scan: Scan, models: Sequence[Model]) -> Result:
        """The result that was measured, but with an empty mask. The network does not run."""
        specs = {model.sha256: model.spec for model in models}
        unmeasured = [
            Organ(
                value=organ.value,
                name=organ.name,
                model=organ.model,
                voxels=0,
                components=0,
                cut_off=False,
                box=None,
                removed_voxels=organ.removed_voxels,
                removed_components=organ.removed_components,
            )
            for organ in self.organs
        ]
        return Result(
            scan=scan,
            mask=zeros(scan.voxels.shape, np.uint8),
            organs=tuple(unmeasured),
            slices=range(len(scan.voxels)),
            models=tuple(Origin(specs[maker.sha256], maker.sha256, maker.precision) for maker in self.models),
            backend=self.backend,
            device=self.device,
            timings={},
            warnings=list(self.warnings),
            reasons=tuple(self.reasons),
            doubt=self.doubt,
        )


def with_codes(caveats: Sequence[Caveat]) -> list[tuple[str, str]]:
    return [(caveat.code, str(caveat)) for caveat in caveats]
