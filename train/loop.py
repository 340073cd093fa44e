"""The training loop: step, validate, checkpoint, resume."""

import math
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from export.checkpoint import Checkpoint
from export.errors import TrainingError
from export.labelled.dataset import Dataset
from export.labelled.metrics import mean_dice
from export.networks import Sensor3D
from export.networks.eager import eager_backend
from runtime.pipeline.run import segment_scan
from runtime.support.terminal import say
from train.cluster import Cluster
from train.losses import LOSSES, reconstruction
from train.optimiser import Optimiser, has_bf16
from train.patches import Patches
from train.recipe import Recipe
from train.sources import Sources, prepare_pools

LAST, BEST = "last.npz", "best.npz"
CHECKPOINT_SECONDS = 60
LOSS_EVERY_STEPS = 50
# The rest of a time budget is left for tuning and export.
TRAINING_SHARE_OF_BUDGET = 0.95
# Small batches make batch norm's statistics noisy, so the end of a run settles them, then trains with them fixed.
NORM_SETTLING_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0
DENOISING_DEVIATION = 0.3


class Trainer:
    """One run, which lives in `folder`. It ends after the recipe's steps or minutes, or when its patience does."""

    def __init__(self, dataset: Dataset, recipe: Recipe, folder: Path, cluster: Cluster, sources: Sources) -> None:
        self.dataset, self.recipe, self.folder, self.cluster, self.sources = dataset, recipe, folder, cluster, sources
        self.training, self.validation = dataset.split(recipe.validation_share, recipe.seed, recipe.fold, recipe.folds)
        self.spec = recipe.spec_for(dataset)
        self.config = recipe.network(len(dataset.labels))
        torch.manual_seed(recipe.seed)
        self.network = self.config.build().to(cluster.device)
        for parameter in self.network.parameters():
            if parameter.ndim > 2:  # Channels-last, in 2D and 3D alike.
                parameter.data = parameter.data.movedim(1, -1).contiguous().movedim(-1, 1)
        self.optimiser = Optimiser(self.network, recipe)
        self.step, self.seconds = 0, 0.0
        self.history: list[dict[str, float]] = []
        self.parent: dict[str, str] | None = None

    def restore(self, checkpoint: Checkpoint) -> None:
        same_kind = checkpoint.spec.labels == self.spec.labels and checkpoint.spec.channels == self.spec.channels
        if checkpoint.run["cases"] != self._case_names() or not same_kind:
            raise TrainingError(
                f"the run in {self.folder} was started on other cases or labels;"
                " give its --data, and any --extra and --no-organ, again"
            )
        self.network.load_state_dict(checkpoint.weights)
        self.optimiser.restore(checkpoint.optimiser)
        self.step, self.seconds, self.history = (checkpoint.run[key] for key in ("step", "seconds", "history"))
        self.parent = checkpoint.run.get("parent")

    @property
    def progress(self) -> float:
        steps, minutes = self.recipe.steps, self.recipe.minutes
        by_time = self.seconds / (60 * minutes * TRAINING_SHARE_OF_BUDGET) if minutes else 0
        return min(1, max(self.step / steps if steps else 0, by_time))

    @property
    def finished(self) -> bool:
        scores, patience = self._scores(), self.recipe.patience
        return bool(scores) and (self.progress == 1 or bool(patience and len(scores) - np.argmax(scores) > patience))

    def run(self) -> None:
        if self.finished:
            return
        started, cache = time.monotonic() - self.seconds, self.folder / f".prepared-{self.cluster.rank}"
        cache.mkdir(parents=True, exist_ok=True)
        try:
            pools = prepare_pools(self.dataset, self.training, self.sources, self.recipe, cache)
            self._train(self._batches(Patches(pools, self.recipe)), started)
        finally:
            shutil.rmtree(cache, ignore_errors=True)

    def _batches(self, patches: Patches) -> torch.utils.data.DataLoader[Any]:
        cluster, on_gpu = self.cluster, self.cluster.device.type == "cuda"
        first = self.step * self.recipe.batch * cluster.size + cluster.rank
        # On a CPU the network needs every core, and a patch costs a small share of its step.
        workers = min(12, max(2, torch.get_num_threads())) if on_gpu else 0
        sampler = range(first, 2**62, cluster.size)
        return torch.utils.data.DataLoader(
            patches, self.recipe.batch, sampler=sampler, num_workers=workers, pin_memory=on_gpu
        )

    def _train(self, batches: torch.utils.data.DataLoader[Any], started: float) -> None:
        cluster, saved = self.cluster, self.seconds
        network: nn.Module = self.network
        if cluster.size > 1:
            network = nn.parallel.DistributedDataParallel(network, find_unused_parameters=self.recipe.depth == 1)
        layout = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
        # Losses stay on the device until they are needed, as reading one makes the CPU wait for a GPU.
        losses: list[Tensor] = []
        with tqdm(total=1, initial=self.progress, desc="training", bar_format=layout, disable=not cluster.leads) as bar:
            for batch in batches:
                losses.append(self._train_on(network, *batch))
                self.step += 1
                self.seconds = cluster.agree(time.monotonic() - started)
                bar.update(self.progress - bar.n)
                due = self.step % self.recipe.validate_every == 0 and self.progress > self.recipe.denoising_share
                validates = due or self.progress == 1
                if validates or self.step % LOSS_EVERY_STEPS == 0:
                    self.history.append({"step": self.step, "loss": self._checked_mean(losses)})
                    bar.set_postfix_str(f"step {self.step}, loss {self.history[-1]['loss']:.4f}", refresh=False)
                    losses = []
                if validates:
                    self._record_validation()
                if validates or self.seconds > saved + CHECKPOINT_SECONDS:
                    if losses:
                        self._checked_mean(losses)
                    self._save(LAST)
                    saved = self.seconds
                if self.finished:
                    return

    def _checked_mean(self, losses: list[Tensor]) -> float:
        mean = torch.stack(losses).mean().item()
        if not math.isfinite(mean):
            raise TrainingError(f"a gradient up to step {self.step} is not finite; the last checkpoint is intact")
        return mean

    def _record_validation(self) -> None:
        self.history[-1]["dice"] = self.cluster.agree(self._validate() if self.cluster.leads else 0.0)
        if self.history[-1]["dice"] == max(self._scores()):
            self._save(BEST)

    def autocast(self) -> torch.autocast:
        """bf16 where the device has it. It needs no loss scaling."""
        return torch.autocast(self.cluster.device.type, torch.bfloat16, enabled=has_bf16(self.cluster.device))

    def _train_on(self, network: nn.Module, *batch: Tensor) -> Tensor:
        """One step. Returns its loss, or NaN if its gradient is not finite."""
        network.train()
        self._settle_batch_norm()
        image, target, weight = (tensor.to(self.cluster.device, non_blocking=True) for tensor in batch)
        loss_of = LOSSES[self.recipe.loss]
        if self.progress < self.recipe.denoising_share:
            noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(self.step)).to(image.device)
            image, target, loss_of = image + DENOISING_DEVIATION * noise, image[:, :1], reconstruction
        if isinstance(self.network, Sensor3D):
            middle = slice(self.recipe.depth // 2, self.recipe.depth // 2 + 1)
            target, weight = target[:, :, middle], weight[:, :, middle]
        with _fastest_kernels():
            with self.autocast():
                logits = network(image.to(memory_format=torch.channels_last_3d))
            loss = loss_of(logits.float(), target, weight)
            loss.backward()
        norm = nn.utils.clip_grad_norm_(network.parameters(), MAX_GRADIENT_NORM)
        self.optimiser.step(self.step, self.progress)
        return loss.detach().where(norm.isfinite(), math.nan)

    def _settle_batch_norm(self) -> None:
        if self.progress <= round(self.recipe.norm_frozen_from - NORM_SETTLING_SHARE, 6):
            return
        for module in self.network.modules():
            if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
                module.momentum = 0.01
                module.train(self.progress < self.recipe.norm_frozen_from)

    def _validate(self) -> float:
        backend = eager_backend(self.network.eval(), self.spec.slabs)
        scores = []
        for case in self.validation:
            scan, truth = self.dataset.read(case)
            with self.autocast():
                mask = segment_scan(scan, self.spec, backend, others=self.dataset.read_others(case, scan)).mask
            scores.append(mean_dice(mask, truth, self.config.classes))
        with tqdm.external_write_mode(sys.stderr):
            say(f"step {self.step}: validation Dice {np.mean(scores):.4f} (worst case {min(scores):.4f})")
        return float(np.mean(scores))

    def _scores(self) -> list[float]:
        return [row["dice"] for row in self.history if "dice" in row]

    def _case_names(self) -> dict[str, list[str]]:
        own = {"training": [c.name for c in self.training], "validation": [c.name for c in self.validation]}
        return own | self.sources.names()

    def _save(self, name: str) -> None:
        if self.cluster.leads:
            run: dict[str, Any] = {"recipe": asdict(self.recipe), "cases": self._case_names(), "parent": self.parent}
            run |= {"step": self.step, "seconds": self.seconds, "history": self.history}
            state = self.network.state_dict(), self.optimiser.state()
            Checkpoint(self.config, self.spec, *state, run).save(self.folder / name)


@contextmanager
def _fastest_kernels() -> Iterator[None]:
    """cuDNN times its kernels for each new shape. That pays for patches, which have one, but not for scans."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
