"""U-Net, Res-U-Net and Dense-U-Net (Kolarik et al. 2019), in 3D and 2D, from one definition."""

from typing import Literal

import torch
from torch import Tensor, nn

from export.networks.layers import Conv, convolve

Wiring = Literal["plain", "residual", "dense"]
LEVELS = 4


class Block(nn.Module):
    """Two convolutions. Returns the second one's output, which `output` joins to the block's input."""

    def __init__(self, inputs: int, width: int, wiring: Wiring, kernel: tuple[int, ...], batch_norm: bool) -> None:
        super().__init__()
        self.wiring, self.width = wiring, width
        self.conv1 = Conv(inputs, width, kernel, batch_norm)
        self.conv2 = Conv(width + (inputs if wiring == "dense" else 0), width, kernel, batch_norm)
        self.channels = width + (0 if wiring == "plain" else inputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.wiring != "dense":
            return self.conv2(self.conv1(x).relu()).relu()
        # conv2([x, conv1(x)]), with the two halves that read x run as one wider convolution.
        reads_x, reads_first = self.conv2.weight.split([x.shape[1], self.width], dim=1)
        both = convolve(x, torch.cat([self.conv1.weight, reads_x]), torch.cat([self.conv1.bias, self.conv2.bias]))
        first, second = both.chunk(2, dim=1)
        return self.conv2.norm(second + convolve(self.conv1.norm(first).relu(), reads_first)).relu()

    def output(self, x: Tensor, features: Tensor) -> Tensor:
        return features if self.wiring == "plain" else torch.cat([x, features], dim=1)


class UNet(nn.Module):
    """Maps slabs [batch, channels, depth, height, width] to logits [batch, classes, depth, height, width].

    Height and width are multiples of 16. A level pools along the slices while their number is even.
    """

    def __init__(
        self,
        wiring: Wiring = "dense",
        *,
        width: int = 32,
        channels: int = 1,
        classes: int = 1,
        depth: int = 16,
        batch_norm: bool = False,
        planar: bool = False,
    ) -> None:
        super().__init__()
        self.wiring, self.planar, self.channels = wiring, planar, channels
        kernel = (1 if planar else 3, 3, 3)
        self.pools = [(1 if planar or depth % 2 ** (level + 1) else 2, 2, 2) for level in range(LEVELS)]

        encoder = []
        for level in range(LEVELS + 1):
            encoder.append(Block(channels, width * 2**level, wiring, kernel, batch_norm))
            channels = encoder[-1].channels
        ups, decoder = [], []
        for level in reversed(range(LEVELS)):
            block = encoder[level]
            skip = block.channels if self.skips_whole_block(level) else block.width
            ups.append(nn.ConvTranspose3d(channels, block.width, self.pools[level], self.pools[level]))
            decoder.append(Block(block.width + skip, block.width, wiring, kernel, batch_norm))
            channels = decoder[-1].channels
        self.encoder, self.ups, self.decoder = nn.ModuleList(encoder), nn.ModuleList(ups), nn.ModuleList(decoder)
        self.head = Conv(channels, classes, (1, 1, 1), batch_norm=False)

    def skips_whole_block(self, level: int) -> bool:
        return self.wiring == "dense" and level == LEVELS - 1

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for level, block in enumerate(self.encoder):
            assert isinstance(block, Block)
            features = block(x)
            x = block.output(x, features)
            if level < LEVELS:
                skips.append(x if self.skips_whole_block(level) else features)
                x = nn.functional.max_pool3d(x, self.pools[level])
        for up, block in zip(self.ups, self.decoder, strict=True):
            assert isinstance(block, Block)
            x = torch.cat([up(x), skips.pop()], dim=1)
            x = block.output(x, block(x))
        return self.head(x)
