"""Finding a trained model, and its files, in a results folder or an exported zip."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from export.importers.pickles import load_checkpoint, load_plain
from runtime.errors import ModelError

Place = Path | zipfile.Path
FINAL = "checkpoint_final.pth"
# Enough for TotalSegmentator's home: nnunet/results/data set/trainer.
SEARCH_DEPTH = 4
MAX_FILE_BYTES = 2**32
KEEP_LARGEST = "remove_all_but_largest_component_from_segmentation"


@dataclass(frozen=True)
class ModelFolder:
    """The folder of one trainer, plans and configuration, which holds the folds."""

    place: Place

    @property
    def name(self) -> str:
        return self.place.name

    @property
    def data_set(self) -> str:
        return PurePath(str(self.place)).parent.name

    def json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._bytes(name)))
        except (ValueError, TypeError) as error:
            raise ModelError(f"{self.place / name} is not valid JSON: {error}") from error

    def folds(self, asked: Sequence[str] | None, checkpoint: str) -> list[str]:
        """Those that were asked for, or else the numbered ones, or else the one trained on all cases."""
        folders = [child for child in self.place.iterdir() if child.name.startswith("fold_") and child.is_dir()]
        held = sorted(child.name.removeprefix("fold_") for child in folders if (child / checkpoint).exists())
        if not held:
            others = sorted({file.name for child in folders for file in child.iterdir() if file.name.endswith(".pth")})
            hint = f"; --checkpoint can name {' or '.join(others)}" if others else ""
            raise ModelError(f"no fold of {self.place} holds {checkpoint}{hint}")
        if missing := [fold for fold in asked or () if fold not in held]:
            raise ModelError(f"{self.place} has no fold {missing[0]} with {checkpoint}; it has {', '.join(held)}")
        return list(dict.fromkeys(asked or [fold for fold in held if fold.isdigit()] or held[:1]))

    def checkpoint(self, fold: str, name: str) -> dict[str, Any]:
        path = f"fold_{fold}/{name}"
        content = load_checkpoint(self._bytes(path), str(self.place / path))
        if not isinstance(content, dict) or not isinstance(content.get("network_weights"), dict):
            raise ModelError(f"{self.place / path} is no nnU-Net v2 checkpoint: it has no network_weights")
        return content

    def post_processing(self, folds: Sequence[str]) -> tuple[tuple[int, ...], ...]:
        """The groups of labels that keep only their largest piece, as nnU-Net chose them in cross-validation."""
        searched = sorted(c.name for c in self.place.iterdir() if c.name.startswith("crossval_results_folds_"))
        places = ["", f"crossval_results_folds_{'_'.join(folds)}/", *(f"{name}/" for name in searched)]
        paths = [path for place in places if (self.place / (path := f"{place}postprocessing.pkl")).exists()]
        if not paths:
            return ()
        name = str(self.place / paths[0])
        functions, keywords = load_plain(self._bytes(paths[0]), name, {KEEP_LARGEST: KEEP_LARGEST})
        if any(f != KEEP_LARGEST for f in functions) or any(k.get("background_label", 0) for k in keywords):
            raise ModelError(f"{name} holds custom post-processing, which cannot be imported")
        return tuple(tuple(sorted(set(_flattened(each["labels_or_regions"])))) for each in keywords)

    def _bytes(self, name: str) -> bytes:
        file = self.place / name
        if not file.exists():
            raise ModelError(f"{self.place} lacks {name}")
        size = file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size
        if size > MAX_FILE_BYTES:
            raise ModelError(f"{file} is larger than {MAX_FILE_BYTES >> 30} GiB")
        try:
            return file.read_bytes()
        except Exception as error:  # Each of a zip's compressions fails in its own way.
            raise ModelError(f"cannot read {file}: {error}") from error


def find_models(source: Path) -> list[ModelFolder]:
    """`source` is a model's folder, one of its folds, a folder above it, or a zip of any of those."""
    if source.is_dir():
        source = source.resolve()
        is_fold = source.name.startswith("fold_")
        return list(_search(source.parent if is_fold else source, SEARCH_DEPTH))
    try:
        return list(_search(zipfile.Path(source), SEARCH_DEPTH))
    except zipfile.BadZipFile:
        return []


def _search(place: Place, depth: int) -> Iterator[ModelFolder]:
    if (place / "plans.json").exists():
        yield ModelFolder(place)
    elif depth:
        children: list[Place] = [*place.iterdir()]
        for child in sorted(children, key=str):
            if child.is_dir() and child.name not in ("ensembles", "__MACOSX"):
                yield from _search(child, depth - 1)


def _flattened(values: Any) -> Iterator[int]:
    if isinstance(values, list | tuple):
        for value in values:
            yield from _flattened(value)
    else:
        yield int(values)
