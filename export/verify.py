"""Checks of an exported model against the PyTorch network that it came from."""

from typing import Any

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

from export.networks import Network
from export.networks.eager import kept_logits
from runtime.backends.base import as_batch
from runtime.backends.torch.interpreter import Interpreter, Step
from runtime.errors import ModelError
from runtime.model.file import HALF_TOLERANCE, Model, relative_error
from runtime.model.spec import ModelSpec

FP32_TOLERANCE = 1e-4
# Half of FP16's range is left for scans that excite the network more than the probes do.
MAX_ACTIVATION = 65504 / 2
PROBE_PLANE = (48, 64)
CPU = torch.device("cpu")


def probes(spec: ModelSpec) -> list[np.ndarray]:
    """Slabs of smooth shapes, of extreme noise, and of the brightest value. FP16 holds them exactly.

    Each is [depth, height, width], or [channel, depth, height, width] where there are several.
    """
    random, shape = np.random.default_rng(0), (spec.slabs.depth, *PROBE_PLANE)
    channels = []
    for channel in spec.inputs:
        smooth = gaussian_filter(random.standard_normal(shape), 4)
        shapes = (0.4 + 0.3 * smooth / smooth.std() + random.normal(0, 0.03, shape)).clip(0, 1)
        slabs = np.stack([shapes, random.integers(0, 2, shape), np.ones(shape)])
        channels.append(6 * slabs - 3 if channel.normalisation.method == "clahe" else slabs)
    stacked = np.stack(channels, axis=1) if len(channels) > 1 else channels[0]
    return list(stacked.astype(np.float16).astype(np.float32))


def verify(model: Model, trained: Network, stored: Network) -> dict[str, float]:
    """Raise unless both graphs match. `stored` is the `trained` network with its weights folded and rounded to FP16.

    Returns the largest errors, and the largest activation.
    """
    single, half = Interpreter(model.graph("fp32"), CPU), Interpreter(model.graph("fp16"), CPU, fuse=False)
    peaks, single_errors, half_logits, trained_logits = [], [], [], []

    def note_peak(step: Step, inputs: list[Any], output: Tensor) -> None:
        peaks.append(float(output.float().abs().nan_to_num(np.inf).max()))

    for probe in probes(model.spec):
        slab = probe.reshape(as_batch(probe.shape))
        exact = kept_logits(stored, model.spec.slabs, slab)
        single_errors.append(np.abs(single(torch.from_numpy(slab)).numpy() - exact).max() / max(1, np.abs(exact).max()))
        half_logits.append(half(torch.from_numpy(slab), note_peak).numpy())
        trained_logits.append(kept_logits(trained, model.spec.slabs, slab))
    if max(peaks) > MAX_ACTIVATION:
        raise ModelError(f"the network would overflow FP16: an activation reaches {max(peaks):.3g}")
    single_error = float(np.max(single_errors))
    if not single_error <= FP32_TOLERANCE:
        raise ModelError(f"the FP32 graph differs from the PyTorch network by {single_error:.2g}")
    # The first probe is also the one that backends must reproduce, so it has to pass by itself.
    half_error = max(relative_error(np.stack(half_logits[:n]), np.stack(trained_logits[:n])) for n in (1, None))
    if half_error > HALF_TOLERANCE:
        raise ModelError(f"the FP16 graph differs from the PyTorch network by {half_error:.1%} of its logits' range")
    return {"fp32": single_error, "fp16": half_error, "activation": max(peaks)}
