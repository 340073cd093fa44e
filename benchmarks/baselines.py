"""What a user would write without slabseg. Run as a module, it is MONAI's usual pipeline from file to file."""

import copy
import sys
import types

import numpy as np
import torch
from scipy import ndimage

from export.networks.unet import Block
from runtime.backends.instructions import cap
from runtime.support.cpu import cpu_features


def plain(network):
    """The network as published, without the merged convolution that training uses."""

    def forward(block, x):
        first = block.conv1(x).relu()
        return block.conv2(torch.cat([x, first], 1) if block.wiring == "dense" else first).relu()

    network = copy.deepcopy(network)
    for module in network.modules():
        if isinstance(module, Block):
            module.forward = types.MethodType(forward, module)
    return network


def has_bf16():
    return "avx512bf16" in cpu_features() and (not cap() or cap().endswith(("BF16", "FP16", "AMX")))


def at_its_best(network, device, compiled=False):
    """Half precision and channels-last, as a function from and to FP32."""
    half = torch.float16 if device == "cuda" else torch.bfloat16 if has_bf16() else torch.float32
    network = plain(network).to(device, half)
    for parameter in network.parameters():
        if parameter.ndim > 3:
            parameter.data = parameter.data.movedim(1, -1).contiguous().movedim(-1, 1)
    network = torch.compile(network) if compiled else network
    return lambda x: network(x.to(half, memory_format=torch.channels_last_3d)).float()


def remove_small_with_scipy(mask, min_voxels):
    numbered, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    keep = np.bincount(numbered.ravel()) >= min_voxels
    keep[0] = False
    return keep[numbered]


@torch.inference_mode()
def sliding_window(network, voxels, spec, device):
    """From array to raw mask, over as many slabs as the paper's tiling takes."""
    from monai.inferers import sliding_window_inference

    image, plan = _windowed(voxels, spec, device), spec.slabs
    window, overlap = (plan.depth, *voxels.shape[1:]), (1 - plan.keep / plan.depth, 0, 0)
    logits = sliding_window_inference(image[None, None], window, 1, network, overlap)
    return (logits[0, 0].sigmoid() > spec.threshold).cpu().numpy()


@torch.inference_mode()
def slab_by_slab(network, voxels, spec, device):
    """The same with no library and no blending. The scan and the mask stay on the device, and nothing waits for it."""
    plan, mask = spec.slabs, torch.empty(voxels.shape, dtype=torch.bool, device=device)
    image = torch.nn.functional.pad(_windowed(voxels, spec, device), (0, 0, 0, 0, plan.margin, plan.depth))
    for start in range(0, len(mask), plan.keep):
        kept, logits = mask[start : start + plan.keep], network(image[None, None, start : start + plan.depth])
        torch.gt(logits[0, 0, plan.margin :][: len(kept)], spec.logit_threshold, out=kept)
    return mask.cpu().numpy()


def _windowed(voxels, spec, device):
    low, high = spec.normalisation.low, spec.normalisation.high
    return (torch.from_numpy(voxels).to(device).float().clamp(low, high) - low) / (high - low)


@torch.inference_mode()
def usual_pipeline(model_name, source, target):
    import nibabel
    from monai import transforms
    from monai.data import MetaTensor
    from monai.inferers import sliding_window_inference

    from export.convert import from_model
    from runtime.model.file import Model

    model = Model.load(model_name)
    spec, network = model.spec, at_its_best(from_model(model)[0], "cpu")
    prepare = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "LPS"),
            transforms.ScaleIntensityRanged("image", spec.normalisation.low, spec.normalisation.high, 0, 1, clip=True),
            transforms.Spacingd("image", spec.spacing),
        ]
    )
    case = prepare({"image": source})
    image = case["image"].as_tensor().permute(0, 3, 2, 1)[None]
    logits = sliding_window_inference(image, (spec.slabs.depth, 128, 128), 1, network, overlap=0.25)
    case["mask"] = MetaTensor(logits[0].permute(0, 3, 2, 1)).copy_meta_from(case["image"])
    back = transforms.Invertd("mask", prepare, "image", nearest_interp=False)(case)["mask"]
    mask = (back[0] > spec.logit_threshold).numpy().astype(np.uint8)
    nibabel.save(nibabel.Nifti1Image(mask, back.affine.numpy()), target)


if __name__ == "__main__":
    usual_pipeline(*sys.argv[1:])
