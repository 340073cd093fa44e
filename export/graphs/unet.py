"""The U-Nets as inference graphs. Every rewrite here leaves the result unchanged."""

from typing import NamedTuple

from export.graphs.assemblies import cut, join
from export.graphs.writer import GraphBuilder
from export.networks.unet import LEVELS, UNet
from runtime.model.spec import Slabs
from runtime.model.weights import Assembly

CHANNEL_MULTIPLE = 8
# Up to this width, one convolution with twice the outputs fills vector units better than two.
MERGE_UP_TO_WIDTH = 8


class Features(NamedTuple):
    """`layout` lists the tensor's channels as runs of (count, real). The others are padding, and meet zero weights."""

    name: str
    depth: int
    layout: tuple[tuple[int, bool], ...]

    @property
    def channels(self) -> int:
        return sum(count for count, real in self.layout if real)

    def spread(self, weight: Assembly, axis: int) -> Assembly:
        """Insert zeros into a weight's input channels wherever this tensor has padding."""
        runs, start = [], 0
        for count, real in self.layout:
            runs.append(cut(weight, axis, start, start + count) if real else cut(weight, axis, -count, 0))
            start += count * real
        return join(runs, axis)


def _plain(name: str, depth: int, channels: int) -> Features:
    return Features(name, depth, ((channels, True),))


def lower_unet(graph: GraphBuilder, network: UNet, plan: Slabs) -> str:
    steps = _Steps(graph, network)
    x, skips = _plain(graph.input, plan.depth, network.channels), []
    for level in range(LEVELS + 1):
        features = steps.block(f"encoder.{level}", x)
        parts = steps.output(x, features)
        if level < LEVELS:
            skips.append(parts if network.skips_whole_block(level) else [features])
            # Pooling each part first leaves an eighth of the voxels to concatenate.
            x = steps.concat([steps.pool(part, network.pools[level]) for part in parts])
    for stage, level in enumerate(reversed(range(LEVELS))):
        # The last block is computed only for the kept slices, and its two convolutions read two more each way.
        margin, pool = 0 if level else plan.margin, network.pools[level]
        unread = max(0, margin - 2) // pool[0]
        up = steps.upsample(f"ups.{stage}", steps.trim(steps.concat(parts), unread), pool)
        x = steps.concat([up, *(steps.trim(part, unread * pool[0]) for part in skips.pop())])
        features = steps.block(f"decoder.{stage}", x, margin - unread * pool[0])
        parts = steps.output(x, features)
    return steps.conv(parts, *graph.layer("head"), depth=plan.keep).name


class _Steps:
    def __init__(self, graph: GraphBuilder, network: UNet) -> None:
        self._graph, self._wiring = graph, network.wiring

    def block(self, name: str, x: Features, margin: int = 0) -> Features:
        graph = self._graph
        (weight_1, bias_1), (weight_2, bias_2) = graph.layer(f"{name}.conv1"), graph.layer(f"{name}.conv2")
        width, depth = weight_1.shape[0], x.depth - 2 * margin
        first_depth = min(x.depth, depth + weight_2.shape[2] - 1)
        if self._wiring != "dense" or width > MERGE_UP_TO_WIDTH or x.channels == 1:
            first = self._relu(self.conv([x], weight_1, bias_1, first_depth))
            return self._relu(self.conv([x, first] if self._wiring == "dense" else [first], weight_2, bias_2, depth))
        wide = join([weight_1, cut(weight_2, 1, 0, x.channels)], axis=0)
        both = self.conv([x], wide, join([bias_1, bias_2], axis=0), first_depth)
        first, from_x = (_plain(half, first_depth, width) for half in graph.split(both.name, [width, width]))
        rest = self.conv([self._relu(first)], cut(weight_2, 1, x.channels), None, depth)
        return self._relu(rest._replace(name=graph.node("Add", self._middle(from_x, depth), rest.name)))

    def output(self, x: Features, features: Features) -> list[Features]:
        return [features] if self._wiring == "plain" else [x, features]

    def conv(self, parts: list[Features], weight: Assembly, bias: Assembly | None, depth: int) -> Features:
        """The middle `depth` slices of a convolution over a concatenation, as a sum over its parts."""
        total, start = "", 0
        for part in parts:
            share = part.spread(cut(weight, 1, start, start + part.channels), axis=1)
            term = self._conv_part(part, share, bias if part is parts[-1] else None, depth)
            total = self._graph.node("Add", total, term) if total else term
            start += part.channels
        return _plain(total, depth, weight.shape[0])

    def _conv_part(self, x: Features, weight: Assembly, bias: Assembly | None, depth: int) -> str:
        graph, (taps, rows, columns) = self._graph, weight.shape[2:]
        unpadded = (0, rows // 2, columns // 2)
        if rows == 1:  # The head: its few outputs are cheaper to trim than its inputs.
            return self._middle(x._replace(name=graph.conv(x.name, weight, bias)), depth)
        if x.depth >= depth + taps - 1:
            return graph.conv(self._middle(x, depth + taps - 1), weight, bias, unpadded)
        if x.depth > 2:
            return graph.conv(x.name, weight, bias)
        # With one or two slices, each output slice uses just the taps that meet a slice.
        slices = [graph.conv(x.name, cut(weight, 2, 1 - z, 1 - z + depth), bias, unpadded) for z in range(depth)]
        return graph.node("Concat", *slices, axis=2) if depth == 2 else slices[0]

    def concat(self, parts: list[Features]) -> Features:
        """Counts like 33 suit tensor cores badly, so the lone image channel is repeated up to a multiple of 8."""
        if len(parts) == 1:
            return parts[0]
        names, layout = [], []
        for part in parts:
            copies = CHANNEL_MULTIPLE if part.layout == ((1, True),) else 1
            names += [part.name] * copies
            layout += [*part.layout, *[(copies - 1, False)] * (copies > 1)]
        return Features(self._graph.node("Concat", *names, axis=1), parts[0].depth, tuple(layout))

    def pool(self, x: Features, size: tuple[int, int, int]) -> Features:
        return x._replace(name=self._graph.pool(x.name, size), depth=x.depth // size[0])

    def upsample(self, name: str, x: Features, size: tuple[int, int, int]) -> Features:
        weight, bias = self._graph.layer(name)
        up = self._graph.node("ConvTranspose", x.name, x.spread(weight, axis=0), bias, pads=[0] * 6, strides=size)
        return _plain(up, x.depth * size[0], weight.shape[1])

    def trim(self, x: Features, slices: int) -> Features:
        return x._replace(name=self._graph.trim(x.name, 2, slices, slices), depth=x.depth - 2 * slices)

    def _middle(self, x: Features, depth: int) -> str:
        return self.trim(x, (x.depth - depth) // 2).name

    def _relu(self, x: Features) -> Features:
        return x._replace(name=self._graph.node("Relu", x.name))
