"""Sensor3D as an inference graph over a run of slices, with its ConvLSTMs unrolled.

Slices are the batch. What depends on one slice alone is computed once for the whole run, and step `t` of
every context reads it through a window that starts at slice `t`.
"""

from dataclasses import replace
from functools import reduce

from export.builder import GraphBuilder
from export.kernels import add, cut, join
from runtime.weights import Assembly
from train.networks.sensor3d import Sensor3D


def lower_sensor3d(graph: GraphBuilder, network: Sensor3D) -> str:
    context, directions = network.context, range(len(network.bidir_1))

    def layer(name: str, x: str) -> str:
        return graph.node("Elu", graph.conv(x, *graph.layer(name)))

    def windows(x: str) -> list[str]:
        return [graph.trim(x, 0, step, context - 1 - step) for step in range(context)]

    def total(terms: list[str]) -> str:
        return reduce(lambda a, b: graph.node("Add", a, b), terms)

    def merge(name: str, skip: str, skip_channels: int, steps: list[str]) -> list[str]:
        weight, bias = graph.layer(name)
        from_skip = windows(graph.conv(skip, cut(weight, 1, 0, skip_channels), bias))
        upsampling = _absorb_upsampling(cut(weight, 1, skip_channels))
        from_below = [graph.node("ConvTranspose", x, upsampling, pads=[1] * 4, strides=[2, 2]) for x in steps]
        return [graph.node("Elu", total([a, b])) for a, b in zip(from_skip, from_below, strict=True)]

    x = graph.node("Unsqueeze", graph.node("Squeeze", graph.input, (0, 1)), (1,))
    skip_1 = layer("conv_2", layer("conv_1", x))
    skip_2 = layer("conv_5", layer("conv_4", graph.pool(skip_1, (2, 2))))
    skip_3 = layer("conv_8", layer("conv_7", graph.pool(skip_2, (2, 2))))
    x = graph.pool(skip_3, (2, 2))

    passes = []
    for direction in directions:
        name, order = f"bidir_1.{direction}", -1 if direction else 1
        gates = windows(graph.conv(x, *graph.layer(f"{name}.input")))[::order]
        passes.append(_unroll(graph, name, gates, first_has_forget=True)[::order])
    steps = [total(list(states)) for states in zip(*passes, strict=True)] or windows(x)

    steps = [layer("conv_12", x) for x in merge("conv_11", skip_3, 4 * network.width, steps)]
    steps = [layer("conv_15", x) for x in merge("conv_14", skip_2, 2 * network.width, steps)]
    steps = merge("conv_17", skip_1, network.width, steps)

    last = []
    for direction in directions:
        name, (first, *rest) = f"bidir_2.{direction}", steps[:: -1 if direction else 1]
        weight, bias = graph.layer(f"{name}.input")
        gates = [graph.conv(first, cut(weight, 0, 0, 3 * network.width), cut(bias, 0, 0, 3 * network.width))]
        gates += [graph.conv(x, weight, bias) for x in rest]
        last.append(_unroll(graph, name, gates, first_has_forget=False)[-1])
    logits = graph.conv(total(last or steps), *graph.layer("head"))
    return graph.node("Unsqueeze", graph.node("Transpose", logits, perm=[1, 0, 2, 3]), (0,))


def _unroll(graph: GraphBuilder, name: str, input_gates: list[str], first_has_forget: bool) -> list[str]:
    """The state after each step. The first has none before it, so no recurrent convolution and no forgetting."""
    recurrent = graph.stored(f"{name}.recurrent")

    def gated(gate: str, value: str) -> str:
        return graph.node("Mul", graph.node("HardSigmoid", gate, alpha=0.2, beta=0.5), value)

    states: list[str] = []
    cell = ""
    for gates in input_gates:
        if states:
            gates = graph.node("Add", gates, graph.conv(states[-1], recurrent))
        count = 4 if states or first_has_forget else 3
        admit, emit, candidate, *forget = graph.split(gates, [recurrent.shape[1]] * count)
        update = gated(admit, graph.node("Tanh", candidate))
        cell = graph.node("Add", gated(forget[0], cell), update) if states else update
        states.append(gated(emit, graph.node("Tanh", cell)))
    return states


def _absorb_upsampling(weight: Assembly) -> Assembly:
    """Doubling each pixel and convolving 3x3 equals one 4x4 transposed convolution, at 4/9 of the work."""
    for axis in (2, 3):
        a, b, c = (cut(weight, axis, tap, tap + 1) for tap in range(3))
        weight = join([c, add([b, c]), add([a, b]), a], axis)
    return replace(weight, transposed=True)
