"""Training and scoring one entry. Each call is meant for a process of its own, and goes on where the last stopped."""

import json
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.compare import nnunet
from benchmarks.compare.entries import NnUNet
from export.checkpoint import Checkpoint
from export.labelled.dataset import Dataset
from runtime import Segmenter
from runtime.support.files import atomic_output
from train.evaluate import from_folder, score_cases
from train.fit import MODEL, fit
from train.loop import LAST
from train.recipe import Recipe
from train.scores import write_scores


@dataclass(frozen=True)
class Trial:
    """`recipe` is the settings that all entries share, with their budget."""

    dataset: Dataset
    recipe: dict
    out: Path

    @property
    def seed(self):
        return self.recipe.get("seed", Recipe.seed)

    def split(self):
        return self.dataset.split(self.recipe.get("validation_share", Recipe.validation_share), self.seed)

    def held_out(self):
        has_test = (self.dataset.folder / "labelsTs").is_dir()
        return {"validation": self.split()[1]} | ({"test": self.dataset.cases("Ts")} if has_test else {})

    def results(self, entry):
        """The folder of an entry's masks and scores."""
        return self.out / entry.run / ("mirrored" if isinstance(entry, NnUNet) and entry.mirroring else "scored")

    def train(self, entry, threads):
        torch.set_num_threads(threads)
        with _logged_in(folder := self.out / entry.run):
            if isinstance(entry, NnUNet):
                nnunet.train(self.dataset, self.split(), self.recipe["minutes"], self.seed, folder)
            elif not (folder / MODEL).exists():
                fit(self.dataset, entry.settings(self.recipe), folder)

    def score(self, entry):
        results, seconds = self.results(entry), []
        # A model numbers its labels 1, 2, ...
        numbered = replace(self.dataset, labels=dict(enumerate(self.dataset.labels.values(), start=1)))
        with _logged_in(folder := self.out / entry.run):
            segment, progress = _load(entry, folder)
            for split, cases in self.held_out().items():
                (masks := results / split).mkdir(parents=True, exist_ok=True)
                for case in cases:
                    started = time.perf_counter()
                    segment(case.image, masks / f"{case.name}.nii.gz")
                    seconds.append(time.perf_counter() - started)
                write_scores(score_cases(self.dataset, cases, from_folder(masks, numbered, cases)), masks)
        facts = {"steps": progress["step"], "minutes": progress["seconds"] / 60}
        with atomic_output(results / "facts.json") as partial:
            partial.write_text(json.dumps(facts | {"seconds": np.median(seconds[1:] or seconds)}))


def _load(entry, folder):
    """A function from file to file, and how far training went."""
    if isinstance(entry, NnUNet):
        return nnunet.load(folder, entry.mirroring), nnunet.read_progress(folder)
    segmenter = Segmenter(folder / MODEL)

    def segment(source, target):
        segmenter.segment(source, accept_implausible=True).save(target)

    return segment, Checkpoint.load(folder / LAST).run


@contextmanager
def _logged_in(folder):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "log.txt").open("a", 1, "utf-8") as log, redirect_stdout(log), redirect_stderr(log):
        yield
