"""Runs an ONNX graph with PyTorch's operators."""

from collections.abc import Callable
from typing import Any

import onnx
import torch
from torch import Tensor

from runtime.backends import steps
from runtime.backends.steps import Step
from runtime.backends.torch import rewrites
from runtime.backends.torch.operators import OPERATORS
from runtime.backends.torch.windows import channels_last
from runtime.errors import BackendError

Observer = Callable[[Step, list[Any], Tensor], None]
_OPERATORS = OPERATORS | rewrites.OPERATORS
# Their inputs after the first are settings. Reading one from a GPU would stall it.
_SET_BY_INPUTS = ("Clip", "Pad", "Resize")


class Interpreter:
    """On a CPU, an FP16 graph is computed as tensor cores do: sums in FP32, and every result rounded to FP16.

    `for_gpu` applies on a CPU the rewrites that a GPU always gets.
    """

    def __init__(self, model: onnx.ModelProto, device: torch.device, fuse: bool = True, for_gpu: bool = False) -> None:
        self.steps, arrays = steps.read_graph(model.graph)
        constants = {name: torch.tensor(array) for name, array in arrays.items()}
        if unknown := {step.operator for step in self.steps} - OPERATORS.keys():
            raise BackendError(f"the torch backend has no operator {', '.join(sorted(unknown))}")
        self._input, self._output = model.graph.input[0].name, model.graph.output[0].name
        if for_gpu or device.type == "cuda":
            self.steps = rewrites.for_gpu(self.steps, constants, self._output)
        elif fuse:
            self.steps = steps.fuse(self.steps)
        self._last_reader = {name: step for step in self.steps for name in step.inputs}
        settings = {name for step in self.steps if step.operator in _SET_BY_INPUTS for name in step.inputs[1:]}
        self._constants: dict[str, Any] = {"": None}
        for name, value in constants.items():
            stays = name in settings or not value.is_floating_point() or not value.ndim
            self._constants[name] = value if stays else channels_last(value).to(device)

    @torch.no_grad()
    def __call__(self, slab: Tensor, observe: Observer | None = None) -> Tensor:
        with torch.autocast(slab.device.type, enabled=False):  # The host's would lower the precision.
            return self._run(slab, observe)

    def _run(self, slab: Tensor, observe: Observer | None) -> Tensor:
        values = self._constants | {self._input: slab}
        for step in self.steps:
            inputs = [values[name] for name in step.inputs]
            widen = step.operator.startswith("Conv") and inputs[0].is_cpu and inputs[0].dtype == torch.float16
            if widen:
                inputs = [x if x is None else x.float() for x in inputs]
            result = _OPERATORS[step.operator](*inputs, **step.attributes)
            for name, value in zip(step.outputs, result if isinstance(result, tuple) else [result], strict=True):
                values[name] = value.half() if widen else value
                if observe:
                    observe(step, inputs, values[name])
            for name in {name for name in step.inputs if self._last_reader[name] is step} - {self._output}:
                del values[name]
        return values[self._output].contiguous()
