"""`python -m train.fit`: from a labelled folder to a verified model file."""

import argparse
import json
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from export.build import verified_bytes, write_file
from export.card import describe
from export.checkpoint import Checkpoint
from export.convert import from_model
from export.errors import TrainingError
from export.labelled.dataset import Dataset
from export.networks import ARCHITECTURES
from export.networks.eager import eager_backend
from runtime.model.file import Model
from runtime.segmenter import Segmenter
from runtime.support.command import positive_integer, positive_number, run_command
from runtime.support.files import atomic_output
from train.allocator import keep_freed_memory
from train.cluster import Cluster, join_cluster
from train.evaluate import from_segmenter, print_summary, score_cases
from train.fingerprint import Machine, derive_settings, take_fingerprint
from train.loop import BEST, LAST, Trainer
from train.plots import plot_curves
from train.recipe import Recipe, read_settings
from train.scores import Score, write_scores
from train.tuning import tune

MODEL = "model.slabseg"
DEFAULT_STEPS = 6000
FINE_TUNING_RATE = 5e-4
_OPTIONS = ("arch", "width", "minutes", "steps", "seed", "folds")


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
    parser.add_argument("--resume", action="store_true", help="go on from the run's last checkpoint")
    return run_command(parser, _fit, argv)


def _fit(arguments: argparse.Namespace) -> None:
    dataset, out = Dataset.open(arguments.data), arguments.out
    if not arguments.resume and (_checkpoints(out) or (out / MODEL).exists()):
        raise TrainingError(f"{out} already holds a run; add --resume, or choose another folder")
    start = Model.load(arguments.init) if arguments.init else None
    fit(dataset, _chosen_settings(arguments, start), out, start)


def fit(dataset: Dataset, chosen: dict[str, Any], out: Path, start: Model | None = None) -> None:
    """Train and export, or go on with the run in `out`. Settings that are not `chosen` are derived."""
    started, earlier = time.monotonic(), _checkpoints(out)
    keep_freed_memory()
    with join_cluster() as cluster:
        recipe = _resumed_recipe(earlier[0], chosen) if earlier else _new_recipe(dataset, chosen, cluster)
        scores = []
        for fold in range(recipe.folds or 1):
            folder = out / f"fold-{fold}" if recipe.folds else out
            trainer = Trainer(dataset, replace(recipe, fold=fold), folder, cluster)
            if (folder / LAST).exists():
                trainer.restore(Checkpoint.load(folder / LAST))
            else:
                trainer.seconds = cluster.agree(time.monotonic() - started)
                if start:
                    _start_from(start, trainer)
            if cluster.leads:
                folder.mkdir(parents=True, exist_ok=True)
                with atomic_output(folder / "recipe.json") as partial:
                    partial.write_text(json.dumps(asdict(trainer.recipe), indent=1))
            trainer.run()
            if cluster.leads:
                scores += _conclude(trainer)
            started = time.monotonic()
        if scores:
            print_summary(scores)
            write_scores(scores, out)


def _checkpoints(out: Path) -> list[Path]:
    return sorted([*out.glob(LAST), *out.glob(f"fold-*/{LAST}")])


def _chosen_settings(arguments: argparse.Namespace, start: Model | None) -> dict[str, Any]:
    chosen = read_settings(arguments.recipe) if arguments.recipe else {}
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    if "minutes" in options:
        chosen.pop("steps", None)
    chosen |= options
    if not start:
        return chosen
    spec, config = start.spec, from_model(start)[1]
    network = {name: value for name, value in asdict(config).items() if name != "classes"}
    if differing := [
        name for name, value in network.items() if chosen.get(name, value) != value and name != "batch_norm"
    ]:
        raise TrainingError(f"{differing[0]} is fixed at {network[differing[0]]} by the model to fine-tune")
    inherited = {
        "spacing": [mm or 0 for mm in spec.spacing],
        "normalisation": asdict(spec.normalisation),
        "keep": spec.slabs.keep,
        "context_mm": spec.slabs.context_mm,
        "plane_size": spec.plane_size,
        "learning_rate": FINE_TUNING_RATE,
    }
    return inherited | chosen | network


def _new_recipe(dataset: Dataset, chosen: dict[str, Any], cluster: Cluster) -> Recipe:
    fingerprint = take_fingerprint(dataset, dataset.cases())
    settings = derive_settings(dataset, fingerprint, cluster.agree(Machine.detect()), chosen)
    recipe = Recipe.from_settings(settings if "minutes" in settings else {"steps": DEFAULT_STEPS} | settings)
    if cluster.leads:
        spacing = " x ".join(f"{mm:g}" if mm else "native" for mm in recipe.spacing)
        patch = " x ".join(map(str, (*recipe.patch[::-1], recipe.depth)))
        print(f"{recipe.arch}, width {recipe.width}, at {spacing} mm; {recipe.batch} patches of {patch} a step")
    return recipe


def _resumed_recipe(checkpoint: Path, chosen: dict[str, Any]) -> Recipe:
    """The run's own recipe, with a new budget if one is given."""
    settings = Checkpoint.load(checkpoint).run["recipe"]
    if "steps" in chosen or "minutes" in chosen:
        settings |= {name: chosen.get(name) for name in ("steps", "minutes")}
    recipe, asked = Recipe.from_settings(settings), Recipe.from_settings(settings | chosen)
    if changed := [name for name in chosen if getattr(recipe, name) != getattr(asked, name)]:
        raise TrainingError(f"the run was started with another {changed[0]}; only its budget can change on --resume")
    return recipe


def _start_from(model: Model, trainer: Trainer) -> None:
    weights = from_model(model)[0].state_dict()
    if model.spec.labels != trainer.spec.labels and not len(model.spec.labels) == len(trainer.spec.labels) == 1:
        weights |= {name: tensor for name, tensor in trainer.network.state_dict().items() if name.startswith("head.")}
    trainer.network.load_state_dict(weights)


def _conclude(trainer: Trainer) -> list[Score]:
    """Export the run. A fold is also scored, and left untuned so that its score is fair."""
    recipe, folder, dataset = trainer.recipe, trainer.folder, trainer.dataset
    plot_curves(trainer.history, folder / "curves.png")
    # A rate that falls to zero ends on its best weights, and a few validation cases would only pick among noise.
    chosen = folder / (BEST if recipe.patience or recipe.decay is not None else LAST)
    final = Checkpoint.load(chosen)
    if not recipe.folds and not (recipe.threshold and recipe.clean_up):
        backend = eager_backend(final.network().to(trainer.cluster.device), final.spec.slabs)
        with trainer.autocast():
            final.spec, score = tune(dataset, trainer.validation, recipe, final.spec, backend)
        final.save(chosen)
        print(f"threshold {final.spec.threshold} and {final.spec.clean_up} give a validation Dice of {score:.4f}")
    write_file(folder / MODEL, verified_bytes(final.network(), final.config, final.spec, describe(final)))
    if not recipe.folds:
        return []
    with Segmenter(folder / MODEL) as segmenter:
        return score_cases(dataset, trainer.validation, from_segmenter(segmenter, dataset))


if __name__ == "__main__":
    raise SystemExit(main())
