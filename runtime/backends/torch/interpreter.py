"""Runs an exported ONNX graph with PyTorch's operators."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor
from torch.nn import functional

from runtime.model.file import INPUT, OUTPUT

_DTYPES = {onnx.TensorProto.FLOAT: torch.float32, onnx.TensorProto.FLOAT16: torch.float16}


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    pads: list[int],
    strides: list[int],
    transposed: bool = False,
    relu: bool = False,
) -> Tensor:
    x, padding, ones = _channels_last(x), pads[: len(strides)], [1] * len(strides)
    # cuDNN's fused kernels want channels in multiples of 8, as tensor cores do.
    if relu and x.is_cuda and x.dtype == torch.float16 and not any(size % 8 for size in weight.shape[:2]):
        if addend is None:
            return torch.cudnn_convolution_relu(x, weight, bias, strides, padding, ones, 1)
        return torch.cudnn_convolution_add_relu(x, weight, _channels_last(addend), 1, bias, strides, padding, ones, 1)
    y = torch.convolution(x, weight, bias, strides, padding, ones, transposed, [0] * len(strides), 1)
    if addend is not None:
        y += addend
    return y.relu_() if relu else y


def _max_pool(x: Tensor, *, kernel_shape: list[int], strides: list[int]) -> Tensor:
    pool = functional.max_pool2d if x.ndim == 4 else functional.max_pool3d
    return pool(x, kernel_shape, strides)


def _slice(x: Tensor, starts: list[int], stops: list[int], axes: list[int]) -> Tensor:
    return x[(*[slice(None)] * axes[0], slice(starts[0], stops[0]))]


OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": torch.add,
    "Cast": lambda x, *, to: x.to(_DTYPES[to]),
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat([_channels_last(part) for part in parts], axis),
    "Conv": _convolve,
    "ConvTranspose": lambda *inputs, **attributes: _convolve(*inputs, transposed=True, **attributes),
    "Elu": functional.elu,
    "MaxPool": _max_pool,
    "Mul": torch.mul,
    "Relu": torch.relu,
    "Slice": _slice,
    "Split": lambda x, sizes, *, axis: x.split(sizes, axis),
    "Squeeze": lambda x, axes: x.squeeze(axes),
    "Tanh": torch.tanh,
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: x.unsqueeze(axes[0]),
}


@dataclass
class Step:
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def _fuse(steps: list[Step]) -> list[Step]:
    """Move each convolution into the Add, and then the Relu, that alone reads it."""
    readers = Counter(name for step in steps for name in step.inputs)
    done: dict[str, Step] = {}
    for step in steps:
        name = step.inputs[-1]
        before = done.get(name)
        if before and before.operator == "Conv" and readers[name] == 1 and not before.attributes.get("relu"):
            if step.operator == "Relu":
                step = Step("Conv", done.pop(name).inputs, step.outputs, before.attributes | {"relu": True})
            elif step.operator == "Add" and len(before.inputs) < 4:
                inputs = [*done.pop(name).inputs, ""][:3]
                step = Step("Conv", [*inputs, step.inputs[0]], step.outputs, before.attributes)
        done[step.outputs[0]] = step
    return list(done.values())


class Interpreter:
    """On a CPU, an FP16 graph is computed as tensor cores do: sums in FP32, and every result rounded to FP16."""

    def __init__(self, model: onnx.ModelProto, device: torch.device, fuse: bool = True) -> None:
        self._constants: dict[str, Any] = {"": None}
        for initializer in model.graph.initializer:
            value = torch.tensor(numpy_helper.to_array(initializer))
            value = _channels_last(value) if value.ndim > 3 else value
            self._constants[initializer.name] = (
                value.to(device) if value.is_floating_point() and value.ndim else value.tolist()
            )
        self.steps = [
            Step(n.op_type, [*n.input], [*n.output], {a.name: onnx.helper.get_attribute_value(a) for a in n.attribute})
            for n in model.graph.node
        ]
        if fuse:
            self.steps = _fuse(self.steps)
        self._last_reader = {name: step for step in self.steps for name in step.inputs}

    @torch.no_grad()
    def __call__(self, slab: Tensor, observe: Callable[[Step, list[Any], Tensor], None] | None = None) -> Tensor:
        values = self._constants | {INPUT: slab}
        for step in self.steps:
            inputs = [values[name] for name in step.inputs]
            widen = step.operator.startswith("Conv") and inputs[0].is_cpu and inputs[0].dtype == torch.float16
            if widen:
                inputs = [x if x is None else x.float() for x in inputs]
            result = OPERATORS[step.operator](*inputs, **step.attributes)
            for name, value in zip(step.outputs, result if isinstance(result, tuple) else [result], strict=True):
                values[name] = value.half() if widen else value
                if observe:
                    observe(step, inputs, values[name])
            for name in {name for name in step.inputs if self._last_reader[name] is step}:
                del values[name]
        return values[OUTPUT].contiguous()
