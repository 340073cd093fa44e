"""Train and score the entries of a comparison on a labelled folder. Run it again to resume."""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.compare.entries import TABLES
from benchmarks.compare.table import format_table
from benchmarks.compare.trial import Trial
from export.errors import TrainingError
from export.labelled.dataset import Dataset
from runtime.support.command import positive_integer, positive_number, run_command
from runtime.support.files import atomic_output
from train.recipe import read_settings


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--data", type=Path, required=True, help="an nnU-Net or Decathlon folder")
    parser.add_argument("--out", type=Path, required=True, help="for each entry's run, and table.md")
    parser.add_argument("--minutes", type=positive_number, required=True, help="each entry's training budget")
    parser.add_argument("--recipe", help="settings that our entries share, as for train.fit; its budget is ignored")
    parser.add_argument("--width", type=positive_integer)
    parser.add_argument("--at-once", type=positive_integer, default=1, help="trainings that divide the cores")
    return run_command(parser, _compare, argv)


def _compare(arguments):
    if arguments.table == "nnunet" and not find_spec("nnunetv2"):
        raise TrainingError("this table needs nnU-Net: pip install nnunetv2")
    recipe = read_settings(arguments.recipe) if arguments.recipe else {}
    recipe |= {"minutes": arguments.minutes, "steps": None, "folds": None}
    recipe |= {"width": arguments.width} if arguments.width else {}
    trial, entries = Trial(Dataset.open(arguments.data), recipe, arguments.out.resolve()), TABLES[arguments.table]
    threads = max(1, torch.get_num_threads() // arguments.at_once)
    _hold_conditions(trial, arguments.table, threads)

    pending = [entry for entry in entries if not (trial.results(entry) / "facts.json").exists()]
    _in_processes("trained", arguments.at_once, trial.train, {e.run: e for e in pending}.values(), threads)
    # Alone and after all training, so that the times are of a quiet machine.
    _in_processes("scored", 1, trial.score, pending)
    with atomic_output(trial.out / "table.md") as partial:
        partial.write_text(table := format_table(trial, entries), "utf-8")
    print(table, end="")


def _hold_conditions(trial, table, threads):
    """Entries that ran under other conditions would not be comparable."""
    cases = [[case.name for case in cases] for cases in (trial.split()[0], *trial.held_out().values())]
    conditions = {"table": table, "threads": threads, "recipe or budget": trial.recipe, "cases": cases}
    path = trial.out / "conditions.json"
    earlier = json.loads(path.read_bytes()) if path.exists() else conditions
    if changed := [name for name in conditions if earlier[name] != conditions[name]]:
        raise TrainingError(f"the comparison in {trial.out} differs in its {changed[0]}; choose another folder")
    trial.out.mkdir(parents=True, exist_ok=True)
    with atomic_output(path) as partial:
        partial.write_text(json.dumps(conditions))


def _in_processes(verb, count, step, entries, *arguments):
    with ProcessPoolExecutor(count, max_tasks_per_child=1) as pool:
        repeated = ([argument] * len(entries) for argument in arguments)
        for entry, _ in zip(entries, pool.map(step, entries, *repeated), strict=True):
            print(f"{verb} {entry.title}", flush=True)


if __name__ == "__main__":
    raise SystemExit(main())
