"""An imported network's graph as operations on one block of memory. It takes the operators of an nnU-Net."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx

from runtime.backends.base import AbsentError
from runtime.backends.numba import layers
from runtime.backends.numba.convolution import Convolution, Filter, Sizes
from runtime.backends.numba.workspace import Buffer, Workspace, place
from runtime.backends.steps import Step, fuse, read_graph
from runtime.model.patch_graph import shape_of

_DEFAULTS = {"group": 1, "auto_pad": b"NOTSET", "dilations": [1, 1, 1], "mode": b"constant"}


def _require(condition: object) -> None:
    """As Python does for an attribute that an operator's method does not take."""
    if not condition:
        raise TypeError


class Program:
    """The `operations` lead from `source`, with its channels first, to `result`, with its channels last.

    The graph asks for `products`, and they make `own_products`, counting channels that only fill a vector.
    """

    def __init__(self, graph: onnx.GraphProto, threads: int) -> None:
        steps, constants = read_graph(graph)
        self._steps, self._threads = fuse(steps), threads
        self.operations: list[Callable[[Workspace], object]] = []
        self.products = self.own_products = 0
        self._buffers: list[Buffer] = []
        self._unread = Counter(name for step in self._steps for name in step.inputs)
        _, channels, *size = shape_of(graph.input[0])
        self.source, first = Buffer((), channels * math.prod(size)), Buffer(tuple(size), channels)
        self._append(partial(layers.take_input, source=self.source, target=first), self.source, first)
        self._values = {graph.input[0].name: first}
        while self._steps:
            step = self._step = self._steps.pop(0)
            self._unread.subtract(step.inputs)
            inputs = [self._values.get(name, constants.get(name)) for name in step.inputs]
            settings = {name: value for name, value in step.attributes.items() if value != _DEFAULTS.get(name)}
            try:
                _require(step.operator in _LOWERINGS and isinstance(inputs[0], Buffer))
                _require((step.operator == "Transpose") == (not self._steps))
                self._values[step.outputs[0]] = _LOWERINGS[step.operator](self, *inputs, **settings)
            except TypeError as error:
                raise AbsentError(f"it runs only networks like nnU-Net's, and not this {step.operator}") from error
        self.result = self._values[graph.output[0].name]
        self.floats = place(self._buffers)

    def conv(
        self,
        x: Buffer,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        addend: Buffer | None = None,
        *,
        pads: Sizes = (),
        strides: Sizes = (),
        kernel_shape: Sizes = (),
        relu: bool = False,
    ) -> Buffer:
        weight = _checked_weight(weight, bias, kernel_shape)
        result = self._filtered(x, Filter(weight[None], bias, _padding(pads), (1, 1, 1, *strides)[-3:]), addend)
        self.products += weight.size * math.prod(result.size)
        return self.rescaled(result, slope=0) if relu else result

    def conv_transpose(
        self,
        x: Buffer,
        weight: np.ndarray,
        bias: np.ndarray | None = None,
        *,
        pads: Sizes = (),
        strides: Sizes = (),
        kernel_shape: Sizes = (),
    ) -> Buffer:
        weight, padding, strides = _checked_weight(weight, bias, kernel_shape), _padding(pads), (1, 1, 1, *strides)[-3:]
        _require(np.array_equal(weight.shape[2:], np.multiply(2, padding) + strides))
        self.products += weight.size * math.prod(x.size)
        return self._filtered(x, Filter.transposed(weight, bias, padding, strides), None)

    def instance_norm(self, x: Buffer, scale: np.ndarray, bias: np.ndarray, *, epsilon: float = 1e-5) -> Buffer:
        _require(_are_constants(scale, bias))
        affine = partial(layers.instance_affine, source=x, scale=scale, bias=bias, epsilon=epsilon)
        return self.rescaled(x, affine=affine, slope=self._slope())

    def batch_norm(self, x: Buffer, *settings: np.ndarray, epsilon: float = 1e-5, momentum: float = 0) -> Buffer:
        _require(_are_constants(*settings))
        fixed = layers.normalising(*settings, epsilon=epsilon)
        return self.rescaled(x, affine=lambda _: fixed, slope=self._slope())

    def add(self, x: Buffer, addend: Buffer) -> Buffer:
        _require(_is_like(addend, x))
        return self.rescaled(x, addend=addend, slope=self._slope())

    def rescaled(
        self, x: Buffer, *, slope: float, addend: Buffer | None = None, affine: layers.Affine | None = None
    ) -> Buffer:
        target = self._reusing(x)
        rescale = partial(layers.rescale, source=x, affine=affine, addend=addend, slope=slope, target=target)
        return self._append(rescale, x, addend, target)

    def concat(self, *parts: Buffer, axis: int) -> Buffer:
        _require(axis == 1 and all(isinstance(part, Buffer) for part in parts))
        target = Buffer(parts[0].size, sum(part.channels for part in parts))
        return self._append(partial(layers.join, parts=parts, rest=0, target=target), *parts, target)

    def pad(self, x: Buffer, pads: np.ndarray, value: np.ndarray) -> Buffer:
        """Only by further channels."""
        _require(_are_constants(pads, value))
        _require((added := int(pads[len(pads) // 2 + 1])) == np.abs(pads).sum())
        target = Buffer(x.size, x.channels + added)
        return self._append(partial(layers.join, parts=[x], rest=value.item(), target=target), x, target)

    def average_pool(self, x: Buffer, *, kernel_shape: Sizes, strides: Sizes) -> Buffer:
        counts, rests = np.divmod(x.size, (1, 1, *strides)[-3:])
        _require(kernel_shape == strides and not rests.any())
        target = Buffer(tuple(counts.tolist()), x.channels)
        return self._append(partial(layers.average, source=x, target=target), x, target)

    def flatten(self, x: Buffer, axes: np.ndarray) -> Buffer:
        """A 2D network is one of a single slice."""
        _require(np.array_equal(axes, [2]))
        return x

    def transpose(self, x: Buffer, *, perm: Sizes) -> Buffer:
        _require(perm == [0, 2, 3, 4, 1])
        target = Buffer((), math.prod(x.size) * x.channels)
        return self._append(partial(layers.give_output, source=x, target=target), x, target)

    def _filtered(self, x: Buffer, given: Filter, addend: Buffer | None) -> Buffer:
        _require(given.weight.shape[2] == x.channels)  # ONNX does not check it, and the kernels check no bounds.
        layer = Convolution(x, given, self._threads)
        self.own_products, target = self.own_products + layer.products, layer.target
        _require(min(target.size) > 0 and (addend is None or _is_like(addend, target)))
        if addend and addend is not x:
            target = self._reusing(addend)
        run = partial(layer.run, addend=addend, target=target)
        return self._append(run, x, addend, layer.scratch, layer.at_points, target)

    def _append(self, operation: Callable[[Workspace], object], *buffers: Buffer | None) -> Buffer:
        """It uses these buffers, of which the last is its result."""
        used = [buffer for buffer in buffers if buffer]
        for buffer in used:
            if buffer.first < 0:
                buffer.first = len(self.operations)
                self._buffers.append(buffer)
            buffer.last = len(self.operations)
        self.operations.append(operation)
        return used[-1]

    def _reusing(self, buffer: Buffer) -> Buffer:
        """Itself where nothing later reads it, and otherwise one like it."""
        is_needed = any(self._unread[name] for name, value in self._values.items() if value is buffer)
        return Buffer(buffer.size, buffer.channels) if is_needed else buffer

    def _slope(self) -> float:
        """Takes over the activation that follows, if that alone reads this step."""
        name, after = self._step.outputs[0], self._steps[0]
        if after.operator not in ("LeakyRelu", "Relu") or after.inputs != [name] or self._unread[name] > 1:
            return 1
        self._steps[0] = Step("Identity", after.inputs, after.outputs, {})
        return after.attributes.get("alpha", 0.01) if after.operator == "LeakyRelu" else 0


_LOWERINGS: dict[str, Callable[..., Buffer]] = {
    "Add": Program.add,
    "AveragePool": Program.average_pool,
    "BatchNormalization": Program.batch_norm,
    "Concat": Program.concat,
    "Conv": Program.conv,
    "ConvTranspose": Program.conv_transpose,
    "Identity": lambda _, x: x,
    "InstanceNormalization": Program.instance_norm,
    "LeakyRelu": lambda program, x, *, alpha=0.01: program.rescaled(x, slope=alpha),
    "Pad": Program.pad,
    "Relu": lambda program, x: program.rescaled(x, slope=0),
    "Squeeze": Program.flatten,
    "Transpose": Program.transpose,
    "Unsqueeze": Program.flatten,
}


def _are_constants(*values: object) -> bool:
    return all(isinstance(value, np.ndarray) for value in values)


def _is_like(value: object, buffer: Buffer) -> bool:
    return isinstance(value, Buffer) and (value.size, value.channels) == (buffer.size, buffer.channels)


def _checked_weight(weight: np.ndarray, bias: np.ndarray | None, kernel_shape: Sizes) -> np.ndarray:
    """With three spatial axes."""
    _require(_are_constants(weight) and weight.ndim in (4, 5) and not isinstance(bias, Buffer))
    _require(tuple(kernel_shape) in ((), weight.shape[2:]))
    return weight if weight.ndim == 5 else weight[:, :, None]


def _padding(pads: Sizes) -> Sizes:
    before = pads[: len(pads) // 2]
    _require(list(pads) == [*before] * 2 and min(pads, default=0) >= 0)
    return (0, 0, 0, *before)[-3:]
