"""Sensor3D as an inference graph over a run of slices, with its ConvLSTMs unrolled.

Slices are the batch. What depends on one slice alone is computed once for the whole run, and step `t` of
every context reads it through a window that starts at slice `t`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, reduce
from typing import NamedTuple

from export.graphs.assemblies import add, cut, diagonal, join
from export.graphs.writer import GraphBuilder
from export.networks.sensor3d import Sensor3D
from runtime.model.weights import Assembly

ADMIT, EMIT, CANDIDATE, FORGET = range(4)
# Eight channels half fill a CPU's vectors, so up to this width the last LSTM's two directions run as one.
PAIR_UP_TO_WIDTH = 8


def lower_sensor3d(graph: GraphBuilder, network: Sensor3D) -> str:
    context, width, directions = network.context, network.width, range(len(network.bidir_1))

    def layer(name: str, x: str) -> str:
        return graph.node("Elu", graph.conv(x, *graph.layer(name)))

    def window(x: str, step: int) -> str:
        return graph.trim(x, 0, step, context - 1 - step)

    def total(*terms: str) -> str:
        return reduce(lambda a, b: graph.node("Add", a, b), terms)

    def halves(name: str, skip: str, skip_channels: int, steps: list[str]) -> list[list[str]]:
        """A convolution over [skip, upsampled step], as its two terms for each step."""
        weight, bias = graph.layer(name)
        from_skip = graph.conv(skip, cut(weight, 1, 0, skip_channels), bias)
        upsampling = _absorb_upsampling(cut(weight, 1, skip_channels))
        from_below = [graph.node("ConvTranspose", x, upsampling, pads=[1] * 4, strides=[2, 2]) for x in steps]
        return [[window(from_skip, step) for step in range(context)], from_below]

    def activated(terms: list[list[str]]) -> list[str]:
        return [graph.node("Elu", total(*pair)) for pair in zip(*terms, strict=True)]

    def bottleneck(direction: int, x: str) -> list[str]:
        gates, order = _gates(graph, [f"bidir_1.{direction}"]), range(context)[:: -1 if direction else 1]
        shared = cache(lambda gate: graph.conv(x, gates[gate].input, gates[gate].bias))

        def excite(gate: int, step: int, state: str) -> str:
            from_input = window(shared(gate), order[step])
            return total(from_input, graph.conv(state, gates[gate].recurrent)) if state else from_input

        return _unroll(graph, context, excite)[:: order.step]

    if network.channels == 1:  # This moves no memory.
        x = graph.node("Unsqueeze", graph.node("Squeeze", graph.input, (0, 1)), (1,))
    else:
        x = graph.node("Transpose", graph.node("Squeeze", graph.input, (0,)), perm=[1, 0, 2, 3])
    skip_1 = layer("conv_2", layer("conv_1", x))
    skip_2 = layer("conv_5", layer("conv_4", graph.pool(skip_1, (2, 2))))
    skip_3 = layer("conv_8", layer("conv_7", graph.pool(skip_2, (2, 2))))
    x = graph.pool(skip_3, (2, 2))
    passes = [bottleneck(direction, x) for direction in directions]
    steps = [total(*states) for states in zip(*passes, strict=True)] or [window(x, step) for step in range(context)]
    steps = [layer("conv_12", x) for x in activated(halves("conv_11", skip_3, 4 * width, steps))]
    steps = [layer("conv_15", x) for x in activated(halves("conv_14", skip_2, 2 * width, steps))]
    terms = halves("conv_17", skip_1, width, steps)

    head, head_bias = graph.layer("head")
    if len(directions) == 2 and width <= PAIR_UP_TO_WIDTH:
        pairs = [[graph.node("Concat", *pair, axis=1) for pair in zip(term, term[::-1], strict=True)] for term in terms]
        last, head = [_last_state(graph, ["bidir_2.0", "bidir_2.1"], activated(pairs))], join([head, head], axis=1)
    else:
        steps = activated(terms)
        last = [_last_state(graph, [f"bidir_2.{d}"], steps[:: -1 if d else 1]) for d in directions] or steps
    logits = graph.conv(total(*last), head, head_bias)
    return graph.node("Unsqueeze", graph.node("Transpose", logits, perm=[1, 0, 2, 3]), (0,))


class _Gate(NamedTuple):
    input: Assembly
    bias: Assembly
    recurrent: Assembly


def _gates(graph: GraphBuilder, lstms: list[str]) -> list[_Gate]:
    """The four gates of these LSTMs, side by side in the channels. A gate on its own can fuse its activation."""
    width = graph.stored(f"{lstms[0]}.recurrent").shape[1]

    def rows(tensor: str, gate: int) -> list[Assembly]:
        return [cut(graph.stored(f"{name}.{tensor}"), 0, gate * width, (gate + 1) * width) for name in lstms]

    return [
        _Gate(diagonal(rows("input.weight", g)), join(rows("input.bias", g), axis=0), diagonal(rows("recurrent", g)))
        for g in (ADMIT, EMIT, CANDIDATE, FORGET)
    ]


def _last_state(graph: GraphBuilder, lstms: list[str], steps: list[str]) -> str:
    gates = _gates(graph, lstms)
    joined = cache(lambda step, state: graph.node("Concat", steps[step], state, axis=1))

    def excite(gate: int, step: int, state: str) -> str:
        weight, bias, recurrent = gates[gate]
        if not state:
            return graph.conv(steps[step], weight, bias)
        return graph.conv(joined(step, state), join([weight, recurrent], axis=1), bias)

    return _unroll(graph, len(steps), excite)[-1]


def _unroll(graph: GraphBuilder, steps: int, excite: Callable[[int, int, str], str]) -> list[str]:
    """The state after each step. `excite(gate, step, state)` is a gate before its activation.

    The first step has no state, so no recurrent convolution and no forget gate.
    """
    states: list[str] = []

    def opened(gate: int) -> str:
        x = excite(gate, len(states), states[-1] if states else "")
        if gate == CANDIDATE:
            return graph.node("Tanh", x)
        # Spelled out, since OpenVINO fuses these into the convolution, but not HardSigmoid.
        return graph.node("Clip", graph.node("Add", graph.node("Mul", x, 0.2), 0.5), 0.0, 1.0)

    cell = ""
    for _ in range(steps):
        update = graph.node("Mul", opened(ADMIT), opened(CANDIDATE))
        cell = graph.node("Add", graph.node("Mul", opened(FORGET), cell), update) if states else update
        states.append(graph.node("Mul", opened(EMIT), graph.node("Tanh", cell)))
    return states


def _absorb_upsampling(weight: Assembly) -> Assembly:
    """Doubling each pixel and convolving 3x3 equals one 4x4 transposed convolution, at 4/9 of the work."""
    for axis in (2, 3):
        a, b, c = (cut(weight, axis, tap, tap + 1) for tap in range(3))
        weight = join([c, add([b, c]), add([a, b]), a], axis)
    return replace(weight, transposed=True)
