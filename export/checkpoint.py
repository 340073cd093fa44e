"""Checkpoints: NumPy archives of tensors with a JSON header, and no pickle."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from export.errors import TrainingError
from export.networks import Network, NetworkConfig
from runtime.model.spec import ModelSpec
from runtime.support.files import atomic_output

FORMAT_VERSION = 1


@dataclass
class Checkpoint:
    """`run` is the loop's own JSON state: its recipe, cases, step and history."""

    config: NetworkConfig
    spec: ModelSpec
    weights: dict[str, Tensor]
    optimiser: dict[str, Tensor] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)

    def network(self) -> Network:
        network = self.config.build()
        network.load_state_dict(self.weights)
        return network.eval()

    def save(self, path: Path) -> None:
        header = {"format": FORMAT_VERSION, "network": asdict(self.config), "spec": asdict(self.spec), "run": self.run}
        arrays: dict[str, Any] = {
            f"{group}/{name}": tensor.detach().cpu().numpy()
            for group, tensors in (("weights", self.weights), ("optimiser", self.optimiser))
            for name, tensor in tensors.items()
        }
        with atomic_output(path) as partial, partial.open("wb") as file:
            np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with np.load(path) as archive:
                header = json.loads(archive["header"].tobytes())
                if header["format"] > FORMAT_VERSION:
                    raise TrainingError(f"{path} was written by a newer slabseg; upgrade to read it")
                weights, optimiser = (
                    {name.removeprefix(group): torch.from_numpy(archive[name]) for name in archive if group in name}
                    for group in ("weights/", "optimiser/")
                )
            config, spec = NetworkConfig(**header["network"]), ModelSpec.from_json(header["spec"])
        except OSError as error:
            raise TrainingError(f"cannot read the checkpoint {path}: {error.strerror or error}") from error
        except (BadZipFile, EOFError, KeyError, TypeError, ValueError) as error:
            raise TrainingError(f"{path} is damaged, or is not a checkpoint of slabseg train") from error
        return cls(config, spec, weights, optimiser, header["run"])
