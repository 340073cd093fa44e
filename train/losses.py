"""Losses over logits [batch, classes, z, y, x], in which the background's logit is zero.

`shares` has the logits' shape, and `weight` one channel that is zero beyond the scan.
"""

from collections.abc import Callable

import torch
from torch import Tensor

VOXELS = (0, 2, 3, 4)


def _log_probabilities(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Of the background, and of each class."""
    background = -torch.nn.functional.softplus(logits.logsumexp(1, keepdim=True) if logits.shape[1] > 1 else logits)
    return background, logits + background


def _dice(logits: Tensor, shares: Tensor, weight: Tensor, smooth: float) -> Tensor:
    predicted, shares = _log_probabilities(logits)[1].exp() * weight, shares * weight
    return (2 * (predicted * shares).sum(VOXELS) + smooth) / ((predicted + shares).sum(VOXELS) + smooth)


def cross_entropy(logits: Tensor, shares: Tensor, weight: Tensor) -> Tensor:
    """For one class, the Dense-U-Net paper's binary cross-entropy."""
    background, _ = _log_probabilities(logits)
    return -((background + (shares * logits).sum(1, keepdim=True)) * weight).sum() / weight.sum().clamp(min=1)


def dice_and_cross_entropy(logits: Tensor, shares: Tensor, weight: Tensor) -> Tensor:
    return cross_entropy(logits, shares, weight) + 0.5 * (1 - _dice(logits, shares, weight, smooth=100).mean())


def weighted_dice(logits: Tensor, shares: Tensor, weight: Tensor) -> Tensor:
    """Sensor3D's equations 4 and 5: each class's Dice over its share of the batch's voxels."""
    present = (shares * weight).sum(VOXELS)
    class_weights = torch.where(present > 0, weight.sum() / present.clamp(min=1), 0)
    return -(class_weights * _dice(logits, shares, weight, smooth=1e-6)).sum()


def reconstruction(logits: Tensor, image: Tensor, weight: Tensor) -> Tensor:
    """For denoising: every output, through a sigmoid, should be the clean image."""
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, image.clamp(0, 1).expand_as(logits), weight)


LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "dice_and_cross_entropy": dice_and_cross_entropy,
    "cross_entropy": cross_entropy,
    "weighted_dice": weighted_dice,
}
