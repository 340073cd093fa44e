"""The Dense-U-Net paper's two jobs, with untrained weights whose head is set to give a mask of a likely size."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from benchmarks import baselines, scans
from export.convert import to_model_file
from export.untrained import CARD, untrained
from runtime.model.file import Model
from runtime.model.spec import CleanUp
from runtime.pipeline.view import ModelView
from runtime.scan import Scan

# The scan's shape, and the slices in a slab.
JOBS = {"spine": ((600, 512, 512), 8), "brain": ((256, 400, 400), 16)}
# Clean-up only removes, and on the public CT it leaves over half even of a block that is cut out of the scan.
FOREGROUND, RAW_FOREGROUND, LOGIT_DEVIATION = (0.01, 0.03), 0.022, 2
BLOCKS, BLOCK_SLICES = 4, 12


@dataclass
class Job:
    """`blocks` are the runs of slices that the head was calibrated on, and `logits` are theirs."""

    title: str
    network: torch.nn.Module
    model: Model
    scan: Scan
    blocks: list[range]
    logits: np.ndarray

    @property
    def slabs(self):
        return math.ceil(len(self.scan.voxels) / self.model.spec.slabs.keep)


def make_job(name, ct, *, device="cpu", blocks=BLOCKS, shape=None, width=32):
    shape, depth = shape or JOBS[name][0], JOBS[name][1]
    network, config, spec = untrained("dense_unet3d", width=width, depth=depth)
    if name == "brain":
        spec = replace(spec, threshold=0.5, clean_up=CleanUp())
    else:  # A smaller copy of the job keeps the same share of the volume.
        min_voxels = spec.clean_up.min_voxels * math.prod(shape) // math.prod(JOBS[name][0])
        spec = replace(spec, clean_up=CleanUp(min_voxels=min_voxels))
    scan, keep = scans.resized(ct, shape), spec.slabs.keep
    length = math.ceil(BLOCK_SLICES / keep) * keep
    starts = [int((shape[0] * (number + 0.5) / blocks - length / 2) // keep * keep) for number in range(blocks)]
    runs = [range(start, start + length) for start in starts]
    logits = _calibrate(network.head, spec, _logits(network, spec, scan, runs, device), scan.voxels[np.array(runs)])
    title = f"paper's {name} job, {'x'.join(map(str, shape[::-1]))}, width {width}, untrained weights"
    return Job(title, network, Model.from_bytes(to_model_file(network, config, spec, CARD)[0]), scan, runs, logits)


@torch.inference_mode()
def _logits(network, spec, scan, runs, device):
    view, plan, compute = ModelView(scan, spec), spec.slabs, baselines.at_its_best(network, device)
    slab, kept = np.empty((plan.depth, *view.grid.shape[1:]), np.float32), []
    for start in (start for run in runs for start in run[:: plan.keep]):
        view.fill(slab, range(start - plan.margin, start - plan.margin + plan.depth))
        logits = compute(torch.from_numpy(slab)[None, None].to(device))
        kept.append(logits[0, 0, plan.margin : plan.margin + plan.keep].cpu().numpy())
    return np.reshape(kept, (len(runs), -1, *slab.shape[1:]))


def _calibrate(head, spec, logits, voxels):
    """Scale and shift the head so that the brightest tissue passes the threshold. Returns the new logits.

    The other sign would mark a chequered pattern in the air. Its logits tie, so that its share would hang on rounding.
    """
    sign = np.sign(np.corrcoef(logits[..., ::3].ravel(), voxels[..., ::3].ravel())[0, 1])
    gain = float(sign * LOGIT_DEVIATION / logits.std())
    shift = spec.logit_threshold - float(np.quantile(gain * logits, 1 - RAW_FOREGROUND))
    head.weight.data *= gain
    head.bias.data = gain * head.bias.data + shift
    return gain * logits + shift


def sample_mask(job, *, air=False):
    """A likeness of the job's mask before clean-up, without running it: the blocks, each repeated to fill its part.

    With `air` it is the mask of the head's other sign, whose isolated voxels are the worst case for clean-up.
    """
    logits, slices = job.logits, len(job.scan.voxels)
    blocks = logits < np.quantile(logits, 0.025) if air else logits > job.model.spec.logit_threshold
    z = np.arange(slices)
    return blocks[z * len(blocks) // slices, z % blocks.shape[1]].view(np.uint8)


def foreground(result):
    """The share of the segmented slices. A whole job's must be within `FOREGROUND`."""
    share = result.organs[0].voxels / result.mask[result.slices.start : result.slices.stop].size
    low, high = FOREGROUND if len(result.slices) == len(result.mask) else (0, 0.1)
    assert low < share < high, f"{share:.2%} of the mask is foreground"
    return share


def expected_precision(backend, device):
    """What a model without INT8 ranges must run in here."""
    if device != "cpu":
        return "fp32" if torch.cuda.is_available() and torch.cuda.get_device_capability() < (7, 0) else "fp16"
    return "bf16" if backend == "openvino" and baselines.has_bf16() else "fp32"
