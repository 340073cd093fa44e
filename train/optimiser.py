"""The optimiser and its learning rate over a run."""

import torch
from torch import Tensor

from export.networks import Network
from train.recipe import Recipe

WARM_UP_STEPS = 100
COOL_DOWN_SHARE = 0.7
WEIGHT_DECAY = 0.03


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
            views = [view for _, view in self._matrices]
            self._parts.append(torch.optim.Muon(views, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"))

    def rate(self, step: int, progress: float) -> float:
        """Keras's inverse-time decay where the recipe has one; otherwise warm up, hold, and fall to zero."""
        if self._recipe.decay is not None:
            return self._recipe.learning_rate / (1 + self._recipe.decay * step)
        return self._recipe.learning_rate * min((step + 1) / WARM_UP_STEPS, 1, (1 - progress) / COOL_DOWN_SHARE)

    def step(self, step: int, progress: float) -> None:
        for parameter, view in self._matrices:
            view.grad = None if parameter.grad is None else parameter.grad.movedim(1, -1).reshape(view.shape)
        for part in self._parts:
            part.param_groups[0]["lr"] = self.rate(step, progress)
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
