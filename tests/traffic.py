"""Counts the bytes that the torch backend would move through a GPU's memory, by running it on the CPU."""

from collections import Counter
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from runtime.backends.torch.interpreter import Interpreter

# Convolutions read and write these too, so they are counted apart from all that lies outside them.
PARTIAL_SUMS = "partial sums"


def _bytes(*trees):
    """An axis of stride 0 is read once."""
    tensors = [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]
    return sum(x[tuple(slice(None if step else 1) for step in x.stride())].nbytes for x in tensors)


def _laid_out(y, operands):
    layout = torch.channels_last_3d if y.ndim == 5 else torch.channels_last
    is_last = any(x.shape[1] > 1 and x.stride(1) == 1 and x.stride(-1) > 1 for x in operands)
    return y.contiguous(memory_format=layout if is_last else torch.contiguous_format)


class _Meter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.moved = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, function.overloadpacket.__name__
        result = function(*arguments, **keywords)
        if "convolution" in name:
            # With cuDNN, PyTorch keeps the layout, and adds the bias in a pass of its own.
            result = _laid_out(result, arguments[:2])
            self.moved["bias"] += 0 if arguments[2] is None else 2 * _bytes(result)
        elif not function.is_view and "empty" not in name:
            read = arguments[1:] if name == "copy_" else arguments
            self.moved[name] += _bytes(read, result)
        return result

    def fused(self, x, weight, addend, alpha, bias, strides, padding, dilations, groups):
        with _disable_current_modes():
            y = torch.conv3d if x.ndim == 5 else torch.conv2d
            y = y(
                x.float(), weight.float(), bias if bias is None else bias.float(), strides, padding, dilations, groups
            )
            self.moved[PARTIAL_SUMS] += 2 * _bytes(addend)
            return _laid_out((y if addend is None else y + addend).relu().half(), (x, weight))


def traffic(graph, slab, **options):
    """The output, and the bytes that each kind of pass reads and writes. `Interpreter` takes the `options`."""
    interpreter, meter = Interpreter(graph, torch.device("cpu"), **options), _Meter()
    with (
        patch.multiple(torch.Tensor, is_cuda=True, is_cpu=False),
        patch("torch.cudnn_convolution_add_relu", meter.fused),
        patch("torch.cudnn_convolution_relu", lambda x, weight, *rest: meter.fused(x, weight, None, 1, *rest)),
        meter,
    ):
        return interpreter(slab), +meter.moved
