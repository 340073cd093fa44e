"""A PyTorch network behind the runtime's pipeline, for validation and as the export's reference."""

import numpy as np
import torch

from export.networks import Network, Sensor3D
from runtime.backends.base import Backend, BlockingLane
from runtime.model.spec import Slabs


@torch.no_grad()
def kept_logits(network: Network, plan: Slabs, slab: np.ndarray) -> np.ndarray:
    """What an exported graph must return for `slab[1, channels, depth, height, width]`."""
    weight = network.head.weight
    logits = network(torch.from_numpy(slab).to(weight.device, weight.dtype)).float().cpu().numpy()
    return logits if isinstance(network, Sensor3D) else logits[:, :, plan.margin : plan.margin + plan.keep]


def eager_backend(network: Network, plan: Slabs) -> Backend:
    lane = BlockingLane(lambda slab: kept_logits(network, plan, slab))
    return Backend("pytorch", str(network.head.weight.device), "fp32", [lane])
