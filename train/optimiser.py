"""The optimiser and its learning rate over a run."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from export.networks import Network
from runtime.support.cpu import cpu_features
from train.recipe import Recipe

WARM_UP_STEPS = 100
COOL_DOWN_SHARE = 0.7
WEIGHT_DECAY = 0.03
# What a kernel's weights grow to under batch norm. Folding it leaves some kernels thirty times smaller.
USUAL_WEIGHT_RMS = 0.1


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return "avx512bf16" in cpu_features()


class _StayInFloat32(TorchFunctionMode):
    """Muon always multiplies in bf16. Emulated, that takes longer than the rest of a step."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return args[0].clone() if func is Tensor.bfloat16 else func(*args, **kwargs or {})


class Optimiser:
    """Adam, or Muon for the hidden convolutions with Adam for the rest. Weights must be channels-last."""

    def __init__(self, network: Network, recipe: Recipe) -> None:
        self._recipe, self._network = recipe, network
        self._matrices: list[tuple[Tensor, Tensor]] = []
        rest = []
        for name, parameter in network.named_parameters():
            if recipe.optimiser == "muon" and parameter.ndim > 2 and parameter.shape[1] > 1 and "head" not in name:
                # Muon takes matrices, so it steps a 2D view of each kernel.
                self._matrices.append((parameter, parameter.detach().movedim(1, -1).view(len(parameter), -1)))
            else:
                rest.append(parameter)
        self._parts: list[torch.optim.Optimizer] = [torch.optim.Adam(rest, fused=True)]
        if self._matrices:
            groups = [{"params": [view]} for _, view in self._matrices]
            self._parts.append(torch.optim.Muon(groups, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"))
        self._has_bf16 = has_bf16(rest[0].device)
        self._is_relative = recipe.relative_steps and not recipe.batch_norm

    def rate(self, step: int, progress: float) -> float:
        """Keras's inverse-time decay where the recipe has one; otherwise warm up, hold, and fall to zero."""
        if self._recipe.decay is not None:
            return self._recipe.learning_rate / (1 + self._recipe.decay * step)
        return self._recipe.learning_rate * min((step + 1) / WARM_UP_STEPS, 1, (1 - progress) / COOL_DOWN_SHARE)

    def step(self, step: int, progress: float) -> None:
        for parameter, view in self._matrices:
            view.grad = None if parameter.grad is None else parameter.grad.movedim(1, -1).reshape(view.shape)
        for part in self._parts:
            is_relative = self._is_relative and isinstance(part, torch.optim.Muon)
            for group in part.param_groups:
                size = group["params"][0].square().mean().sqrt().item() / USUAL_WEIGHT_RMS if is_relative else 1
                group["lr"] = self.rate(step, progress) * size
            with nullcontext() if self._has_bf16 else _StayInFloat32():
                part.step()
        self._network.zero_grad()

    def state(self) -> dict[str, Tensor]:
        return {
            f"{number}/{index}/{name}": tensor
            for number, part in enumerate(self._parts)
            for index, tensors in part.state_dict()["state"].items()
            for name, tensor in tensors.items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        nested = [part.state_dict() for part in self._parts]
        for key, tensor in state.items():
            number, index, name = key.split("/")
            nested[int(number)]["state"].setdefault(int(index), {})[name] = tensor
        for part, saved in zip(self._parts, nested, strict=True):
            part.load_state_dict(saved)
            # A file holds C order, and the fused Adam walks its moments in the memory order of their weights.
            for parameter, moments in part.state.items():
                for name, tensor in moments.items():
                    if tensor.ndim:
                        moments[name] = torch.empty_like(parameter).copy_(tensor)
