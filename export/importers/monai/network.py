"""A bundle's network with its weights, and its ONNX graph."""

import io
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

from export.importers.monai.config import Component, Config, explained
from export.importers.onnx.graph import OPSET, Layout
from export.importers.pickles import load_checkpoint
from runtime.errors import ModelError

USUAL_WEIGHTS = "models/model.pt"
_WEIGHT_KEYS = ("model", "state_dict", "net", "network", "model_state_dict")
# What torch.compile and DataParallel put before the names of the weights.
_WRAPPERS = re.compile(r"^(_orig_mod\.|module\.)+")


class Network(torch.nn.Module):
    """Returns the first of its outputs: the rest are for deep supervision."""

    def __init__(self, entry: Any, weights: Path, keys: list[str]) -> None:
        super().__init__()
        if isinstance(entry, Component):
            # These would download weights, which the checkpoint then replaces.
            offline = {name: False for name in ("pretrained", "pretrain") if entry.arguments.get(name) is True}
            with explained(f"network {entry.name} cannot be built"):
                entry = Component(entry.target, entry.arguments | offline).build()
        if not isinstance(entry, torch.nn.Module) or isinstance(entry, torch.jit.ScriptModule):
            raise ModelError(f"the bundle's network is a {type(entry).__name__}, but must be a PyTorch module")
        _load(entry, weights, keys)
        self.inner = entry.cpu().float()
        self.eval().requires_grad_(False)

    def forward(self, patch: torch.Tensor) -> torch.Tensor:
        scores = self.inner(patch)
        return scores[0] if isinstance(scores, list | tuple) else scores

    def run(self, patch: np.ndarray) -> np.ndarray:
        return self(torch.from_numpy(patch)).numpy()

    def exported(self, layout: Layout) -> onnx.ModelProto:
        buffer, shape = io.BytesIO(), layout.shape(layout.channels)
        with explained(f"network cannot be exported for patches of shape {list(shape)}"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a trace holds for one shape alone, which is all that it is for.
            torch.onnx.export(self, (torch.zeros(shape),), buffer, opset_version=OPSET, dynamo=False)  # type: ignore[arg-type]
        return onnx.load_model_from_string(buffer.getvalue())


def find_weights(config: Config, root: Path, chosen: str | None) -> tuple[Path, list[str]]:
    """The checkpoint, and the keys under which it may hold the network."""
    loaders = config.keys_of("CheckpointLoader")
    if len(loaders) > 1:
        raise ModelError("the bundle loads several checkpoints, and only one network can be imported")
    keys = [key for loader in loaders for key in config.value(config.find(loader, "load_dict")) or ()]
    named = config.value(config.find(loaders[0], "load_path")) if loaders and not chosen else USUAL_WEIGHTS
    path = root / "models" / chosen if chosen else root / named
    if not path.is_file():
        others = sorted(file.name for file in root.glob("models/*.pt*"))
        hint = f"; --checkpoint can name {' or '.join(others)}" if others else ""
        raise ModelError(f"the bundle lacks its weights, {path.parent.name}/{path.name}{hint}")
    return path, [*keys, *_WEIGHT_KEYS]


def _load(network: torch.nn.Module, path: Path, keys: list[str]) -> None:
    """Every weight must be there, whatever the bundle allows: a network that is partly random gives wrong masks."""
    content = load_checkpoint(path.read_bytes(), path.name)
    if not isinstance(content, Mapping):
        raise ModelError(f"{path.name} holds no named weights")
    held = next((content[key] for key in keys if isinstance(content.get(key), Mapping)), content)
    given = {_WRAPPERS.sub("", str(name)): value for name, value in held.items()}
    own = {_WRAPPERS.sub("", name): name for name in network.state_dict()}
    with explained(f"network does not fit {path.name}"):
        network.load_state_dict({own.get(name, name): value for name, value in given.items()})
