"""Rewrites that spare a GPU passes over its memory. None changes the result, but for the order of sums."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from runtime.backends.steps import Step, fuse

CHANNEL_MULTIPLE = 8


def for_gpu(steps: list[Step], constants: dict[str, Tensor], output: str) -> list[Step]:
    """It adds to `constants`."""
    steps = fuse(_concatenate_last(steps, constants, output))
    steps = _pad_images(_add_biases_while_joining(steps, output), constants)
    return [Step("TiledMax", s.inputs, s.outputs, s.attributes) if _pools_tiles(s) else s for s in steps]


def _readers(steps: list[Step], output: str) -> Counter[str]:
    return Counter([output, *(name for step in steps for name in step.inputs)])


def _concatenate_last(steps: list[Step], constants: dict[str, Tensor], output: str) -> list[Step]:
    """Where a convolution is computed slice by slice, add and rectify each slice, so that they fuse into it."""
    readers, done, even = _readers(steps, output), dict[str, Step](), set[str]()

    def has_parts_of_one_shape(concat: Step) -> bool:
        parts = [done.get(name) for name in concat.inputs]
        convolutions = [part for part in parts if part and part.operator == "Conv" and part.inputs[1] in constants]
        kinds = {(conv.inputs[0], constants[conv.inputs[1]].shape, str(conv.attributes)) for conv in convolutions}
        return len(convolutions) == len(parts) > 1 and len(kinds) == 1

    for step in steps:
        name = step.outputs[0]
        if step.operator == "Concat" and has_parts_of_one_shape(step):
            even.add(name)
        elif (
            step.operator in ("Add", "Relu")
            and all(source in even and readers[source] == 1 for source in step.inputs)
            and len({(done[source].attributes["axis"], len(done[source].inputs)) for source in step.inputs}) == 1
        ):
            concats = [done.pop(source) for source in step.inputs]
            parts = [f"{name} part {number}" for number in range(len(concats[0].inputs))]
            for part, *operands in zip(parts, *(concat.inputs for concat in concats), strict=True):
                done[part] = Step(step.operator, operands, [part], {})
            step = Step("Concat", parts, [name], concats[0].attributes)
            even.add(name)
        done[name] = step
    return list(done.values())


def _add_biases_while_joining(steps: list[Step], output: str) -> list[Step]:
    """PyTorch adds a transposed convolution's bias in a pass of its own, though a concatenation copies it next."""
    readers, makers = _readers(steps, output), {step.outputs[0]: step for step in steps}
    for step in steps:
        if step.operator != "Concat" or step.attributes["axis"] != 1:
            continue
        first = makers.get(step.inputs[0])
        if first and first.operator == "ConvTranspose" and len(first.inputs) == 3 and readers[step.inputs[0]] == 1:
            step.operator, step.inputs, step.attributes = "BiasedConcat", [first.inputs.pop(), *step.inputs], {}
    return steps


def _pad_images(steps: list[Step], constants: dict[str, Tensor]) -> list[Step]:
    """One channel has no channels-last layout to pass on, and no fused kernel. Its copies meet zero weights."""
    done: dict[str, Step] = {}
    for step in steps:
        weight = constants.get(step.inputs[1]) if step.operator == "Conv" else None
        if weight is not None and weight.ndim > 3 and weight.shape[1] == 1 and step.attributes.get("group", 1) == 1:
            image, wide_weight = f"{step.inputs[0]} padded", f"{step.inputs[1]} padded"
            done.setdefault(image, Step("RepeatChannel", step.inputs[:1], [image], {"times": CHANNEL_MULTIPLE}))
            constants[wide_weight] = functional.pad(weight, [0, 0] * (weight.ndim - 2) + [0, CHANNEL_MULTIPLE - 1])
            step.inputs[:2] = image, wide_weight
        done[step.outputs[0]] = step
    return list(done.values())


def _pools_tiles(step: Step) -> bool:
    settings = step.attributes
    is_plain = step.operator == "MaxPool" and settings.keys() == {"kernel_shape", "strides"}
    return is_plain and settings["kernel_shape"] == settings["strides"]


def _tiled_max(x: Tensor, *, kernel_shape: list[int], strides: list[int]) -> Tensor:
    """PyTorch's own pooling also writes where each maximum was, in 64 bits."""
    x = x.movedim(1, -1)
    for axis, size in reversed(list(enumerate(kernel_shape, start=1))):
        x = x.narrow(axis, 0, x.shape[axis] // size * size).unflatten(axis, (-1, size))
    tiles = x.new_empty([x.shape[0], *x.shape[1:-1:2], x.shape[-1]])
    return torch.amax(x, list(range(2, x.ndim - 1, 2)), out=tiles).movedim(-1, 1)


def _repeat_channel(x: Tensor, *, times: int) -> Tensor:
    return x.movedim(1, -1).expand(*[-1] * (x.ndim - 1), times).contiguous().movedim(-1, 1)


def _biased_concat(bias: Tensor | None, *parts: Tensor) -> Tensor:
    first, *others = (part.movedim(1, -1) for part in parts)
    widths = [part.shape[1] for part in parts]
    joined = first.new_empty([*first.shape[:-1], sum(widths)])
    first_slot, *other_slots = joined.split(widths, -1)
    torch.add(first, 0 if bias is None else bias, out=first_slot)
    for slot, part in zip(other_slots, others, strict=True):
        slot.copy_(part)
    return joined.movedim(-1, 1)


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "BiasedConcat": _biased_concat,
    "RepeatChannel": _repeat_channel,
    "TiledMax": _tiled_max,
}
