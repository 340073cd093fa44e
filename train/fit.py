"""Train a model on a labelled folder, and export it as a verified model file."""

import argparse
import json
import math
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from export.build import verified_bytes, write_file
from export.card import describe
from export.checkpoint import Checkpoint
from export.errors import TrainingError
from export.labelled.dataset import Dataset
from export.limits import measure_limits
from export.networks import ARCHITECTURES
from export.networks.eager import eager_backend
from runtime.model.file import Model
from runtime.model.spec import ModelSpec
from runtime.segmenter import Segmenter
from runtime.support.command import positive_integer, positive_number, run_command
from runtime.support.files import atomic_output
from runtime.support.terminal import say
from train.allocator import keep_freed_memory
from train.cluster import Cluster, join_cluster
from train.evaluate import from_segmenter, print_summary, score_cases
from train.fingerprint import Machine, derive_settings, take_fingerprint
from train.loop import BEST, LAST, Trainer
from train.parent import inherit, lineage, load_weights
from train.plots import plot_curves
from train.recipe import Recipe, read_settings
from train.scores import Score, write_scores
from train.sources import Sources
from train.tuning import tune

MODEL = "model.slabseg"
DEFAULT_STEPS = 6000
_OPTIONS = ("arch", "width", "minutes", "steps", "seed", "folds")
_BUDGETS = ("steps", "minutes")


def main(argv: Sequence[str] | None = None, prog: str = "python -m train.fit") -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="an nnU-Net or Decathlon folder")
    parser.add_argument("--out", type=Path, required=True, help="the run's folder")
    parser.add_argument("--recipe", help="a packaged recipe's name or a TOML file; what it leaves out is derived")
    parser.add_argument("--arch", choices=ARCHITECTURES)
    parser.add_argument("--width", type=positive_integer)
    parser.add_argument("--minutes", type=positive_number, help="the time budget, for each fold")
    parser.add_argument("--steps", type=positive_integer, help="a budget that, unlike minutes, a seed reproduces")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--folds", type=positive_integer, help="cross-validate by patient, in this many runs")
    parser.add_argument("--init", metavar="MODEL", help="fine-tune a shipped model or a .slabseg file")
    parser.add_argument("--extra", type=Path, metavar="DATA", help="more labelled cases, never used for validation")
    parser.add_argument("--no-organ", type=Path, metavar="FOLDER", help="scans in which none of the labels occurs")
    parser.add_argument("--resume", action="store_true", help="go on from the run's last checkpoint")
    return run_command(parser, _fit, argv)


def _fit(arguments: argparse.Namespace) -> None:
    dataset = Dataset.open(arguments.data)
    _check_folder(arguments.out, resume=arguments.resume)
    chosen = read_settings(arguments.recipe) if arguments.recipe else {}
    if arguments.minutes:
        chosen.pop("steps", None)
    chosen |= {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    parent = Model.load(arguments.init) if arguments.init else None
    sources = Sources.open(dataset, extra=arguments.extra, no_organ=arguments.no_organ)
    fit(dataset, chosen, arguments.out, parent=parent, sources=sources)


def fit(
    dataset: Dataset, chosen: dict[str, Any], out: Path, *, parent: Model | None = None, sources: Sources | None = None
) -> None:
    """Train and export, or go on with the run in `out`. Settings that are not `chosen` are derived."""
    started, sources = time.monotonic(), sources or Sources()
    earlier = next(map(Checkpoint.load, _in_run(out, LAST)), None)
    keep_freed_memory()
    with join_cluster() as cluster:
        if earlier:
            recipe = _resumed_recipe(earlier, sources.usable(chosen, dataset))
            _check_parent(earlier, parent, folds_remain=len(_in_run(out, LAST)) < (recipe.folds or 1))
        else:
            chosen = inherit(parent, dataset, chosen) if parent else chosen
            recipe = _new_recipe(dataset, sources.shares() | sources.usable(chosen, dataset), cluster)
        scores = []
        for fold in range(recipe.folds or 1):
            folder = out / f"fold-{fold}" if recipe.folds else out
            trainer = Trainer(dataset, replace(recipe, fold=fold), folder, cluster, sources)
            _start(trainer, parent, seconds=time.monotonic() - started)
            trainer.run()
            if cluster.leads:
                scores += _conclude(trainer)
            started = time.monotonic()
        if scores:
            write_scores(scores, out)
            print_summary(scores)


def _in_run(out: Path, name: str) -> list[Path]:
    return sorted([*out.glob(name), *out.glob(f"fold-*/{name}")])


def _check_folder(out: Path, *, resume: bool) -> None:
    """No run may start over another's checkpoint or model."""
    for model in _in_run(out, MODEL):
        if not model.with_name(LAST).exists():
            raise TrainingError(f"{model.parent} holds a model, but no {LAST} to resume from; choose another folder")
    if resume and not _in_run(out, LAST):
        raise TrainingError(f"{out} holds no checkpoint ({LAST}); start the run with its options, without --resume")
    if not resume and _in_run(out, LAST):
        raise TrainingError(f"{out} already holds a run; add --resume, or choose another folder")


def _check_parent(earlier: Checkpoint, parent: Model | None, *, folds_remain: bool) -> None:
    recorded = earlier.run.get("parent")
    if recorded and folds_remain and not parent:
        raise TrainingError(f"folds remain to be started from the {recorded['name']} model; give --init again")
    # The first release did not record a parent.
    if parent and "parent" in earlier.run and recorded != lineage(parent):
        raise TrainingError("the run was not started from that model; only its budget can change on --resume")


def _new_recipe(dataset: Dataset, chosen: dict[str, Any], cluster: Cluster) -> Recipe:
    fingerprint = take_fingerprint(dataset, dataset.cases())
    settings = derive_settings(dataset, fingerprint, cluster.agree(Machine.detect()), chosen)
    recipe = Recipe.from_settings(settings if "minutes" in settings else {"steps": DEFAULT_STEPS} | settings)
    if cluster.leads:
        spacing = " x ".join(f"{mm:g}" if mm else "native" for mm in recipe.spacing)
        patch = " x ".join(map(str, (*recipe.patch[::-1], recipe.depth)))
        say(f"{recipe.arch}, width {recipe.width}, at {spacing} mm; {recipe.batch} patches of {patch} a step")
    return recipe


def _resumed_recipe(earlier: Checkpoint, chosen: dict[str, Any]) -> Recipe:
    """The run's own recipe, with a new budget if one is given."""
    settings = earlier.run["recipe"]
    if chosen.keys() & _BUDGETS:
        settings = settings | {name: chosen.get(name) for name in _BUDGETS}
    if earlier.run.get("parent"):  # A parent's batch norm is folded, whatever was chosen.
        chosen = chosen | {"batch_norm": settings["batch_norm"]}
    recipe, asked = Recipe.from_settings(settings), Recipe.from_settings(settings | chosen)
    if changed := [name for name in chosen if getattr(recipe, name) != getattr(asked, name)]:
        raise TrainingError(f"the run was started with another {changed[0]}; only its budget can change on --resume")
    return recipe


def _start(trainer: Trainer, parent: Model | None, *, seconds: float) -> None:
    """From the folder's checkpoint, or else from the parent's weights or random ones."""
    folder = trainer.folder
    if (folder / LAST).exists():
        trainer.restore(Checkpoint.load(folder / LAST))
    else:
        trainer.seconds = trainer.cluster.agree(seconds)
        if parent:
            load_weights(parent, trainer.dataset, trainer.network)
    if parent:
        trainer.parent = lineage(parent)
    if trainer.cluster.leads:
        folder.mkdir(parents=True, exist_ok=True)
        with atomic_output(folder / "recipe.json") as partial:
            partial.write_text(json.dumps(asdict(trainer.recipe), indent=1))


def _conclude(trainer: Trainer) -> list[Score]:
    """Export the run. A fold is also scored, and left untuned so that its score is fair."""
    recipe, folder, dataset = trainer.recipe, trainer.folder, trainer.dataset
    plot_curves(trainer.history, folder / "curves.png")
    # A rate that falls to zero ends on its best weights, and a few validation cases would only pick among noise.
    chosen = folder / (BEST if recipe.patience or recipe.decay is not None else LAST)
    final = Checkpoint.load(chosen)
    if not recipe.folds:
        final.spec = _calibrated(final, trainer)
        final.save(chosen)
    write_file(folder / MODEL, verified_bytes(final.network(), final.config, final.spec, describe(final)))
    if not recipe.folds:
        return []
    with Segmenter(folder / MODEL) as segmenter:
        return score_cases(dataset, trainer.validation, from_segmenter(segmenter, dataset))


def _calibrated(final: Checkpoint, trainer: Trainer) -> ModelSpec:
    """The spec with what the validation cases decide: threshold, clean-up, and the limits of a plausible mask."""
    started, spec, recipe = time.monotonic(), final.spec, trainer.recipe
    backend = eager_backend(final.network().to(trainer.cluster.device), spec.slabs)
    with trainer.autocast():
        if not (recipe.threshold and recipe.clean_up):
            spec, score = tune(trainer.dataset, trainer.validation, recipe, spec, backend)
            say(f"threshold {spec.threshold} and {spec.clean_up} give a validation Dice of {score:.4f}")
        spent = trainer.seconds + time.monotonic() - started
        left = 60 * recipe.minutes - spent if recipe.minutes else math.inf
        return replace(spec, limits=measure_limits(spec, backend, trainer.dataset, trainer.validation, seconds=left))


if __name__ == "__main__":
    raise SystemExit(main())
