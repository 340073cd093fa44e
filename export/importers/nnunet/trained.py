"""One trained nnU-Net model as a part of ours."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from export.importers.assemble import Converted
from export.importers.nnunet.data_set import channels_of, classes_of
from export.importers.nnunet.folder import ModelFolder
from export.importers.nnunet.lower import lower
from export.importers.nnunet.network import load_unet
from export.importers.nnunet.plans import architecture_of, reader_orientation, resolve, steps_of
from runtime.errors import ModelError
from runtime.model.patches import Part, Window

# nnU-Net sums in FP16 with weights that peak at 10, so this is its least weight and the step of its smallest sums.
QUANTUM = 2**-24 / 10


class Trained:
    """`part` has nnU-Net's own defaults, and `orientation` is what its reader turns scans to, if it does."""

    def __init__(self, folder: ModelFolder, folds: Sequence[str], checkpoint: str) -> None:
        self.folder, self.folds, self._checkpoint = folder, folds, checkpoint
        with self.reading():
            self.plans, self.data_set = folder.json("plans.json"), folder.json("dataset.json")
            first = folder.checkpoint(folds[0], checkpoint)
            self.trainer = str(first.get("trainer_name", "its trainer"))
            self.configuration = first.get("init_args", {}).get("configuration") or folder.name.rpartition("__")[2]
            settings = resolve(self.plans, self.configuration)
            has_statistics = any(name.endswith("running_mean") for name in first["network_weights"])
            self._architecture = architecture_of(settings, batch_norm=has_statistics)
            self.orientation = reader_orientation(self.plans)
            self.channels, self.classes = channels_of(self.data_set, self.plans), classes_of(self.data_set)
            size, width = tuple(settings["patch_size"]), self._architecture.features[0]
            if np.mod(size, np.prod(self._architecture.strides, axis=0)).any():
                raise ModelError(f"the patch {size} is no multiple of the network's strides")
            mirror = sorted(axis + 3 - len(size) for axis in first.get("inference_allowed_mirroring_axes") or ())
            self.part = Part(
                window=Window((1, *size)[-3:], mirror=tuple(map(int, mirror)), floor=QUANTUM, quantum=QUANTUM),
                values=self.classes.values,
                steps=steps_of(self.plans, settings),
                activation="sigmoid" if self.classes.are_regions else "softmax",
                folds=len(folds),
                features=width if len(folds) == 1 and width < len(self.classes.values) else 0,
            )

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise ModelError(f"the plans or dataset.json of {self.folder.place} lack {error}") from error
        except (AttributeError, IndexError, TypeError, ValueError, RuntimeError) as error:
            raise ModelError(f"the files of {self.folder.place} are not as nnU-Net v2 writes them: {error}") from error

    def networks(self) -> Iterator[Converted]:
        for fold in self.folds:
            with self.reading():
                converted = self._converted(self.folder.checkpoint(fold, self._checkpoint)["network_weights"])
            yield converted

    def _converted(self, weights: dict[str, torch.Tensor]) -> Converted:
        part, channels = self.part, len(self.channels)
        unet = load_unet(self._architecture, weights, channels=channels, classes=len(part.values), trainer=self.trainer)
        if not all(math.isfinite(tensor.sum()) for tensor in unet.parameters()):
            raise ModelError(f"the weights of {self.folder.place} hold NaN or infinity: its training diverged")
        network = unet if part.features else nn.Sequential(unet, unet.head)
        is_flat = len(self._architecture.kernels[0]) == 2

        def source(probe: np.ndarray) -> np.ndarray:
            patch = torch.from_numpy(probe)
            return (network(patch[:, :, 0])[:, :, None] if is_flat else network(patch)).numpy()

        last = unet.head.state_dict()
        return Converted(
            graph=lower(network, channels=channels, outputs=part.outputs, size=part.window.size),
            source=source,
            head=torch.column_stack([last["weight"].flatten(1), last["bias"]]).numpy() if part.features else None,
        )
