"""Small networks with random weights, and their model files."""

import functools
import io
import json
import zipfile
from dataclasses import replace
from hashlib import sha256

import numpy as np
import torch

from export.convert import to_model_file
from export.networks import NetworkConfig
from export.networks.eager import kept_logits
from export.verify import probes
from runtime.backends import open_backend
from runtime.backends.ensemble import Ensemble
from runtime.backends.shortlist import shortlisted
from runtime.model.file import Model
from runtime.model.spec import ModelSpec, Normalisation

DENSE = NetworkConfig("dense_unet3d", 2, 8, batch_norm=True)
SENSOR = NetworkConfig("sensor3d", 2, 3, batch_norm=True)


def random_network(config):
    """Biases and batch norm statistics are random too, so that a rewrite that drops one shows."""
    torch.manual_seed(0)
    network = config.build().eval()
    for name, tensor in network.state_dict().items():
        if name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.1)
        elif name.endswith(("running_var", "norm.weight")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.ndim > 2:
            tensor.mul_(1.5)
    return network


def spec_of(config, keep=4, **changes):
    slabs = config.slabs(
        min(keep, config.depth) if config.arch != "sensor3d" else keep, 4 if config.arch == "sensor3d" else None
    )
    labels = tuple("abc"[: config.classes])
    return replace(ModelSpec("tiny", labels, "any", (None,) * 3, Normalisation("window", 0, 100), slabs), **changes)


@functools.cache
def model_bytes(config=DENSE, keep=4, **changes):
    """Its head is centred, so that its masks are neither empty nor full."""
    network, spec = random_network(config), spec_of(config, keep, **changes)
    network.head.bias.data -= float(np.median(kept_logits(network, spec.slabs, probes(spec)[0][None, None])))
    return to_model_file(network, config, spec, "A card.")[0]


def tiny_model(*arguments, **changes):
    return Model.from_bytes(model_bytes(*arguments, **changes))


def edited(data, members=None, **manifest_changes):
    """A model file with other content, and checksums that match it."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()} | (members or {})
    manifest = json.loads(contents.pop("manifest.json")) | manifest_changes
    manifest["sha256"] = {name: sha256(content).hexdigest() for name, content in contents.items()}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in {"manifest.json": json.dumps(manifest), **contents}.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def as_on_a_gpu(model):
    """An imported model's graphs as a GPU gets them, on the CPU."""

    def open_one(network):
        return open_backend(listed := shortlisted(network), "onnxruntime", "cpu").verified(listed)

    return Ensemble(model.networks, open_one(model.networks[0]), open_one, threads=None)
