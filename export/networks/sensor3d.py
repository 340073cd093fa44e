"""Sensor3D (Novikov et al. 2019). Layers carry the names of the paper's Table I."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, interpolate, max_pool2d

from export.networks.layers import Conv, convolve

Recurrence = Literal["bidirectional", "forward", "none"]
KERNEL = (3, 3)


def hard_sigmoid(x: Tensor) -> Tensor:
    """Keras 2's, which the paper used; torch's has a slope of 1/6."""
    return (0.2 * x + 0.5).clamp(0, 1)


class ConvLSTM(nn.Module):
    """One direction, without peepholes. The gates are ordered input, output, candidate, forget."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.input = Conv(inputs, 4 * width, KERNEL, batch_norm=False)
        self.recurrent = nn.Parameter(nn.init.orthogonal_(torch.empty(4 * width, width, *KERNEL)))
        nn.init.ones_(self.input.bias[3 * width :])

    def forward(self, steps: list[Tensor]) -> list[Tensor]:
        states: list[Tensor] = []
        cell = None
        for step in steps:
            gates = self.input(step)
            if states:
                gates = gates + convolve(states[-1], self.recurrent)
            admit, emit, candidate, forget = gates.chunk(4, dim=1)
            update = hard_sigmoid(admit) * candidate.tanh()
            cell = update if cell is None else hard_sigmoid(forget) * cell + update
            states.append(hard_sigmoid(emit) * cell.tanh())
        return states


class Sensor3D(nn.Module):
    """Maps slices [batch, channels, n + context - 1, height, width] to logits [batch, classes, n, height, width].

    Height and width are multiples of 8. `context` is the paper's o. Its ablations are `context=1`,
    `recurrence="forward"`, and `recurrence="none"`, which sums over the slices instead.
    """

    def __init__(
        self,
        *,
        width: int = 64,
        channels: int = 1,
        classes: int = 1,
        context: int = 3,
        batch_norm: bool = False,
        recurrence: Recurrence = "bidirectional",
    ) -> None:
        super().__init__()
        self.width, self.context, self.channels = width, context, channels
        directions = {"bidirectional": 2, "forward": 1, "none": 0}[recurrence]

        def conv(inputs: int, outputs: int) -> Conv:
            return Conv(inputs, outputs, KERNEL, batch_norm)

        self.conv_1, self.conv_2 = conv(channels, width), conv(width, width)
        self.conv_4, self.conv_5 = conv(width, 2 * width), conv(2 * width, 2 * width)
        self.conv_7, self.conv_8 = conv(2 * width, 4 * width), conv(4 * width, 4 * width)
        self.bidir_1 = nn.ModuleList(ConvLSTM(4 * width, 8 * width) for _ in range(directions))
        self.conv_11 = conv((12 if directions else 8) * width, 4 * width)
        self.conv_12 = conv(4 * width, 4 * width)
        self.conv_14, self.conv_15 = conv(6 * width, 2 * width), conv(2 * width, 2 * width)
        self.conv_17 = conv(3 * width, width)
        self.bidir_2 = nn.ModuleList(ConvLSTM(width, width) for _ in range(directions))
        self.head = Conv(width, classes, (1, 1), batch_norm=False)

    def forward(self, run: Tensor) -> Tensor:
        batch = run.shape[0]
        # Every context is computed on its own, as in the paper: [context * batch * n, channels, height, width].
        x = run.unfold(2, self.context, 1).permute(5, 0, 2, 1, 3, 4).flatten(0, 2)
        skip_1 = elu(self.conv_2(elu(self.conv_1(x)).contiguous(memory_format=torch.channels_last)))
        skip_2 = elu(self.conv_5(elu(self.conv_4(max_pool2d(skip_1, 2)))))
        skip_3 = elu(self.conv_8(elu(self.conv_7(max_pool2d(skip_2, 2)))))
        x = max_pool2d(skip_3, 2)
        if self.bidir_1:
            forward, *backward = self._both_ways(self.bidir_1, x)
            x = sum((torch.cat(states[::-1]) for states in backward), torch.cat(forward))
        x = elu(self.conv_12(elu(self.conv_11(_join(skip_3, x)))))
        x = elu(self.conv_15(elu(self.conv_14(_join(skip_2, x)))))
        x = elu(self.conv_17(_join(skip_1, x)))
        last = [states[-1] for states in self._both_ways(self.bidir_2, x)] or x.chunk(self.context)
        return self.head(sum(last[1:], last[0])).unflatten(0, (batch, -1)).transpose(1, 2)

    def _both_ways(self, directions: nn.ModuleList, x: Tensor) -> list[list[Tensor]]:
        steps = list(x.chunk(self.context))
        return [lstm(steps[::order]) for lstm, order in zip(directions, (1, -1), strict=False)]


def _join(skip: Tensor, coarse: Tensor) -> Tensor:
    return torch.cat([skip, interpolate(coarse, scale_factor=2, mode="nearest")], dim=1)
