"""Between PyTorch networks and model files."""

import copy
from dataclasses import asdict, replace

import numpy as np
import onnx
import torch

from export.graphs.sensor3d import lower_sensor3d
from export.graphs.unet import lower_unet
from export.graphs.writer import GraphBuilder
from export.networks import Network, NetworkConfig, Sensor3D, fold_batch_norm
from export.networks.eager import kept_logits
from export.verify import probes, verify
from runtime.backends.base import as_batch
from runtime.errors import ModelError
from runtime.model.file import Model, Precision, pack
from runtime.model.graph import elements_per_pixel
from runtime.model.spec import ModelSpec

PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16")


def to_model_file(
    network: Network, config: NetworkConfig, spec: ModelSpec, card: str
) -> tuple[bytes, dict[str, float]]:
    """The bytes of a verified model file, and what `verify` measured."""
    trained = copy.deepcopy(network).cpu().eval()
    stored = copy.deepcopy(trained)
    fold_batch_norm(stored)
    weights = {name: tensor.numpy() for name, tensor in stored.half().state_dict().items()}
    for name, tensor in weights.items():
        if not np.isfinite(tensor).all():
            raise ModelError(f"the network would overflow FP16: {name} is too large, or not finite")
    stored.float()

    graph = GraphBuilder(weights)
    logits = lower_sensor3d(graph, stored) if isinstance(stored, Sensor3D) else lower_unet(graph, stored, spec.slabs)
    graphs = {precision: graph.serialise(logits, spec, precision) for precision in PRECISIONS}
    probe = probes(spec)[0]
    reference = probe.astype(np.float16), kept_logits(stored, spec.slabs, probe.reshape(as_batch(probe.shape)))[0]
    largest = elements_per_pixel(onnx.load_model_from_string(graphs["fp32"]), spec.slabs)
    description = asdict(replace(config, batch_norm=False))
    data = pack(spec, card, description, weights, graphs, graph.assemblies, largest, reference)
    return data, verify(Model.from_bytes(data), trained, stored)


def from_model(model: Model) -> tuple[Network, NetworkConfig]:
    """The network in a model file, with its batch norm folded."""
    if model.spec.patches:
        raise ModelError(f"the {model.spec.name} model was imported, so it cannot be exported again or fine-tuned")
    try:
        config = NetworkConfig(**model.network)
        with torch.device("meta"):  # Takes no memory, whatever size the manifest claims.
            network = config.build()
        weights = {name: torch.tensor(tensor, dtype=torch.float32) for name, tensor in model.weights().items()}
        network.load_state_dict(weights, assign=True)
    except (TypeError, RuntimeError) as error:
        raise ModelError(f"the weights of {model.spec.name} do not fit its network: {error}") from error
    return network.eval(), config
