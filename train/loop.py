"""The training loop: step, validate, checkpoint, resume."""

import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from runtime.job import segment_scan
from train.checkpoint import Checkpoint
from train.dataset import Case, Dataset
from train.errors import TrainingError
from train.inference import eager_backend
from train.losses import LOSSES
from train.metrics import dice
from train.networks import Sensor3D
from train.optimiser import Optimiser
from train.patches import Patches
from train.prepared import prepare
from train.recipe import Recipe

LAST, BEST = "last.npz", "best.npz"
CHECKPOINT_SECONDS = 60
# Small batches make batch norm's statistics noisy, so the end of a run trains with them fixed, as they will be used.
FROZEN_NORM_FROM = 0.85
NORM_SETTLES_FROM = 0.8
MAX_GRADIENT_NORM = 1.0


def split_cases(cases: list[Case], recipe: Recipe) -> tuple[list[Case], list[Case]]:
    """Training and validation cases."""
    if len(cases) < 2:
        raise TrainingError("training needs at least two cases, so that one can be held out for validation")
    count = min(max(1, round(len(cases) * recipe.validation_share)), len(cases) - 1)
    held_out = set(np.random.default_rng(recipe.seed).permutation(len(cases))[:count])
    return [c for i, c in enumerate(cases) if i not in held_out], [c for i, c in enumerate(cases) if i in held_out]


class Trainer:
    """One run, which lives in `folder`. It ends after the recipe's steps, or sooner when `minutes` are spent."""

    def __init__(self, dataset: Dataset, recipe: Recipe, folder: Path, minutes: float | None = None) -> None:
        self.dataset, self.recipe, self.folder, self.minutes = dataset, recipe, folder, minutes
        self.training, self.validation = split_cases(dataset.cases(), recipe)
        self.spec = recipe.spec(tuple(dataset.labels.values()), dataset.modality)
        self.config = recipe.network(len(dataset.labels))
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        torch.manual_seed(recipe.seed)
        self.network = self.config.build().to(self.device)
        for parameter in self.network.parameters():
            if parameter.ndim > 2:
                parameter.data = parameter.data.movedim(1, -1).contiguous().movedim(-1, 1)
        self.optimiser = Optimiser(self.network, recipe)
        self.step, self.seconds = 0, 0.0
        self.history: list[dict[str, float]] = []

    def restore(self, checkpoint: Checkpoint) -> None:
        if checkpoint.run["cases"] != self._case_names() or checkpoint.spec.labels != self.spec.labels:
            raise TrainingError(f"the run in {self.folder} was started on other cases or labels")
        self.network.load_state_dict(checkpoint.weights)
        self.optimiser.restore(checkpoint.optimiser)
        self.step, self.seconds, self.history = (checkpoint.run[key] for key in ("step", "seconds", "history"))

    @property
    def progress(self) -> float:
        return max(self.step / self.recipe.steps, self.seconds / (60 * self.minutes) if self.minutes else 0)

    def run(self) -> None:
        started = time.monotonic() - self.seconds
        with TemporaryDirectory(prefix="prepared-", dir=self.folder) as cache:
            for case in self.validation:
                self.dataset.read(case)  # A fault in one is named now, not at the first validation.
            cases = [prepare(self.dataset, c, self.spec, Path(cache)) for c in tqdm(self.training, "preparing")]
            batches = torch.utils.data.DataLoader(
                Patches(cases, self.recipe),
                self.recipe.batch,
                sampler=range(self.step * self.recipe.batch, self.recipe.steps * self.recipe.batch),
                num_workers=min(torch.get_num_threads(), 12) if self.device.type == "cuda" else 0,
            )
            losses, saved = [], self.seconds
            with tqdm(total=100, desc="training", bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}") as bar:
                for batch in batches:
                    if self.progress >= 1 and self.history or self._out_of_patience():
                        break
                    losses.append(self._train_on(*batch))
                    self.step, self.seconds = self.step + 1, time.monotonic() - started
                    bar.set_postfix_str(f"step {self.step}, loss {np.mean(losses[-50:]):.4f}", refresh=False)
                    bar.update(min(100 * self.progress, 100) - bar.n)
                    validates = self.step % self.recipe.validate_every == 0 or self.progress >= 1
                    if validates:
                        self._validate(float(np.mean(losses)))
                        losses = []
                    if validates or self.seconds > saved + CHECKPOINT_SECONDS:
                        self._checkpoint().save(self.folder / LAST)
                        saved = self.seconds

    def _autocast(self) -> torch.autocast:
        if self.device.type == "cuda":
            fast = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            fast = torch.cpu._is_avx512_bf16_supported()
        return torch.autocast(self.device.type, torch.bfloat16, enabled=fast)

    def _train_on(self, image: Tensor, shares: Tensor, weight: Tensor) -> float:
        self.network.train()
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d) and self.progress > NORM_SETTLES_FROM:
                module.momentum = 0.01
                module.train(self.progress < FROZEN_NORM_FROM)
        if isinstance(self.network, Sensor3D):
            middle = slice(self.recipe.depth // 2, self.recipe.depth // 2 + 1)
            shares, weight = shares[:, :, middle], weight[:, :, middle]
        with self._autocast():
            logits = self.network(image.to(self.device, memory_format=torch.channels_last_3d))
        loss = LOSSES[self.recipe.loss](logits.float(), shares.to(self.device), weight.to(self.device))
        loss.backward()
        if not nn.utils.clip_grad_norm_(self.network.parameters(), MAX_GRADIENT_NORM).isfinite():
            raise TrainingError(f"the gradient at step {self.step} is not finite; the last checkpoint is intact")
        self.optimiser.step(self.step, min(self.progress, 1))
        return loss.item()

    def _validate(self, loss: float) -> None:
        backend, scores = eager_backend(self.network.eval(), self.spec.slabs), []
        for case in self.validation:
            scan, truth = self.dataset.read(case)
            with self._autocast():
                mask = segment_scan(scan, self.spec, backend).mask
            scores.append(np.mean([dice(mask == v, truth == v) for v in range(1, self.config.classes + 1)]))
        score = float(np.mean(scores))
        best = all(score > earlier["dice"] for earlier in self.history)
        self.history.append({"step": self.step, "seconds": self.seconds, "loss": loss, "dice": score})
        tqdm.write(f"step {self.step}: loss {loss:.4f}, validation Dice {score:.4f} (worst case {min(scores):.4f})")
        if best:
            self._checkpoint().save(self.folder / BEST)

    def _out_of_patience(self) -> bool:
        if not self.recipe.patience or not self.history:
            return False
        return len(self.history) - 1 - int(np.argmax([row["dice"] for row in self.history])) >= self.recipe.patience

    def _case_names(self) -> dict[str, list[str]]:
        return {"training": [c.name for c in self.training], "validation": [c.name for c in self.validation]}

    def _checkpoint(self) -> Checkpoint:
        run: dict[str, Any] = {"recipe": asdict(self.recipe), "minutes": self.minutes, "cases": self._case_names()}
        run |= {"step": self.step, "seconds": self.seconds, "history": self.history}
        return Checkpoint(self.config, self.spec, self.network.state_dict(), self.optimiser.state(), run)
