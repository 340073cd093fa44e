"""Where a run's patches come from: its own cases, and the other scans that it is given."""

from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from export.errors import TrainingError
from export.labelled.dataset import Case, Dataset, read_like, scans_in
from runtime.model.spec import ModelSpec
from runtime.pipeline.view import ModelView
from runtime.readers import read_scan
from runtime.support.terminal import say
from train.contrasts import body_codes, head_codes
from train.fingerprint import read_suitable
from train.prepared import Pool, PreparedCase, prepare
from train.recipe import Recipe

REGIONS = "regionsTr"
EXTRA_SHARE, NO_ORGAN_SHARE = 0.25, 0.1


@dataclass(frozen=True)
class Sources:
    """`extra` is a second labelled folder, and `no_organ` are scans that hold none of the labels."""

    extra: Dataset | None = None
    no_organ: tuple[Path, ...] = ()

    @classmethod
    def open(cls, dataset: Dataset, *, extra: Path | None, no_organ: Path | None) -> "Sources":
        """Reads every scan, so a faulty one is named here."""
        return cls(_open_extra(extra, dataset) if extra else None, _open_no_organ(no_organ) if no_organ else ())

    def names(self) -> dict[str, list[str]]:
        extra = [case.name for case in self.extra.cases()] if self.extra else []
        named = {"extra": extra, "no_organ": [path.name for path in self.no_organ]}
        return {kind: names for kind, names in named.items() if names}

    def shares(self) -> dict[str, float]:
        """For a recipe that names none."""
        return {"extra_share": EXTRA_SHARE * bool(self.extra), "no_organ_share": NO_ORGAN_SHARE * bool(self.no_organ)}

    def usable(self, settings: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
        """The settings without those whose data is missing, so that a packaged recipe serves for any folder."""
        needs = {
            "extra_share": ("--extra", self.extra),
            "no_organ_share": ("--no-organ", self.no_organ),
            "synthesis": (REGIONS, (dataset.folder / REGIONS).is_dir()),
        }
        unused = {name: data for name, (data, given) in needs.items() if settings.get(name) and not given}
        for name, data in unused.items():
            say(f"without {data}, the recipe's {name} is left out")
        return {name: value for name, value in settings.items() if name not in unused}


def _open_extra(folder: Path, dataset: Dataset) -> Dataset:
    extra = Dataset.open(folder)
    if (extra.modalities, list(extra.labels.values())) != (dataset.modalities, list(dataset.labels.values())):
        raise TrainingError(f"{folder} must have the channels and labels of {dataset.folder}, in the same order")
    if repeated := {case.name for case in extra.cases()} & {case.name for case in dataset.cases()}:
        raise TrainingError(f"both folders hold a case {min(repeated)}, which validation might then have seen")
    for case in extra.cases():
        read_suitable(extra, case)
    return extra


def _open_no_organ(folder: Path) -> tuple[Path, ...]:
    paths = tuple(scans_in(folder).values())
    if not paths:
        raise TrainingError(f"{folder} holds no scans")
    for path in paths:
        read_scan(path)
    return paths


def prepare_pools(dataset: Dataset, cases: list[Case], sources: Sources, recipe: Recipe, folder: Path) -> list[Pool]:
    """Resample every source into `folder`: on the model's grid and, if the recipe asks, on one twice as coarse."""
    spec = recipe.spec_for(dataset)
    preparer = _Preparer(recipe, folder)

    def pools_at(spec: ModelSpec, share: float) -> list[Pool]:
        own = [preparer.labelled(dataset, case, spec) for case in tqdm(cases, "preparing", disable=None)]
        pools = [Pool(own, share * (1 - recipe.extra_share - recipe.no_organ_share))]
        if sources.extra:
            extra = [preparer.labelled(sources.extra, case, spec) for case in sources.extra.cases()]
            pools.append(Pool(extra, share * recipe.extra_share))
        if sources.no_organ:
            empty = [preparer.without_organ(path, spec) for path in sources.no_organ]
            pools.append(Pool(empty, share * recipe.no_organ_share))
        return pools

    pools = pools_at(spec, 1 - recipe.half_scale_share)
    if recipe.half_scale_share:
        x, y, z = (mm and 2 * mm for mm in spec.spacing)
        pools += pools_at(replace(spec, spacing=(x, y, z)), recipe.half_scale_share)
    return pools


class _Preparer:
    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self._synthesis = recipe.synthesis
        self._paths = (folder / f"{number}.npy" for number in count())

    def labelled(self, dataset: Dataset, case: Case, spec: ModelSpec) -> PreparedCase:
        scan, mask = dataset.read(case)
        prepared = prepare(scan, mask, spec, next(self._paths), others=dataset.read_others(case, scan))
        if not self._synthesis or not (dataset.folder / REGIONS).is_dir():
            return prepared
        path = scans_in(dataset.folder / REGIONS).get(case.name)
        if not path:
            raise TrainingError(f"{case.image} has no counterpart in {dataset.folder / REGIONS}")
        try:
            codes = head_codes(ModelView(scan, spec), read_like(path, scan), self._synthesis)
        except ValueError as error:
            raise TrainingError(f"{path} {error}") from error
        return self._with_codes(prepared, codes)

    def without_organ(self, path: Path, spec: ModelSpec) -> PreparedCase:
        scan = read_scan(path)
        prepared = prepare(scan, np.zeros(scan.voxels.shape, np.uint8), spec, next(self._paths))
        return self._with_codes(prepared, body_codes(ModelView(scan, spec))) if self._synthesis else prepared

    def _with_codes(self, case: PreparedCase, codes: np.ndarray) -> PreparedCase:
        path = next(self._paths)
        np.save(path, codes)
        return replace(case, codes=path)
