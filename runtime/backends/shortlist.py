"""An imported network that returns only each voxel's best classes, so that a GPU has less to copy back.

Each of the `LISTED` channels is a whole number: a logit in `STEPS` to the unit, times `CLASSES`, plus its class.
Float32 holds that exactly, and the largest number is the best class. The other classes are given the last listed
logit, so that near ties stay near. A further channel is the sum of all logits, which carries any NaN.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from runtime.backends.network import Network, sample_places
from runtime.model.file import Precision, Ranges, relative_error
from runtime.model.imported import ImportedNetwork
from runtime.model.patches import Part

if TYPE_CHECKING:
    import onnx

LISTED, STEPS, CLASSES = 7, 128, 256
CHANNELS = LISTED + 1
FEWEST_CLASSES = 12


def can_shortlist(part: Part) -> bool:
    """Regions do not compete, features are not classes, and a few logits are as quickly copied whole."""
    return part.activation == "softmax" and not part.activated and not part.features and part.outputs >= FEWEST_CLASSES


def shortlisted(network: Network) -> Network:
    """Or the network itself, where that cannot be done."""
    return Shortlisted(network) if isinstance(network, ImportedNetwork) and can_shortlist(network.part) else network


@dataclass(frozen=True)
class Shortlisted:
    whole: ImportedNetwork
    int8: Ranges = field(default_factory=dict)
    elements_per_pixel: float = 1.0

    @property
    def sha256(self) -> str:
        return f"{self.whole.sha256}, best {LISTED}"

    def graph(self, precision: Precision) -> "onnx.ModelProto":
        from onnx import helper, numpy_helper

        model = self.whole.graph(precision)
        graph, output = model.graph, model.graph.output[0]
        for node in graph.node:
            node.output[:] = ["shortlist/logits" if name == output.name else name for name in node.output]

        def add(operator: str, *inputs: str | np.ndarray, **attributes: object) -> str:
            name = f"shortlist/{len(graph.node)}"
            names = [given if isinstance(given, str) else f"{name}/{place}" for place, given in enumerate(inputs)]
            constants = [(given, at) for given, at in zip(inputs, names, strict=True) if not isinstance(given, str)]
            graph.initializer.extend(numpy_helper.from_array(*constant) for constant in constants)
            graph.node.append(helper.make_node(operator, names, [name], **attributes))  # type: ignore[arg-type]
            return name

        steps = add("Round", add("Mul", "shortlist/logits", np.array([STEPS], np.float32)))
        classes = np.arange(self.whole.part.outputs, dtype=np.float32)
        keys = add("Add", add("Mul", steps, np.array([CLASSES], np.float32)), classes)
        # Rounds of plain operators, since libraries tune TopK for a few long rows, and not millions of short ones.
        best = [add("ReduceMax", keys, axes=[4])]
        while len(best) < LISTED:
            keys = add("Where", add("Equal", keys, best[-1]), np.array([-1e30], np.float32), keys)
            best.append(add("ReduceMax", keys, axes=[4]))
        add("Concat", *best, add("ReduceSum", "shortlist/logits", np.array([4], np.int64)), axis=4)
        graph.node[-1].output[0] = output.name
        output.type.tensor_type.shape.dim[4].dim_value = CHANNELS
        return model

    def reference(self) -> tuple[np.ndarray, np.ndarray]:
        return self.whole.reference()

    def error_of(self, output: np.ndarray, expected: np.ndarray) -> float:
        """Of its output for the probe. A class that is listed must have its logit, and any other a lower one."""
        classes = self.whole.part.outputs
        if output.shape != (*self.whole.part.window.size, CHANNELS):
            return np.inf
        voxels, wanted = np.divmod(sample_places(output.size // CHANNELS * classes), classes)
        steps, listed = np.divmod(output.reshape(-1, CHANNELS)[voxels, :LISTED], CLASSES)
        logits, is_wanted = steps / STEPS, listed == wanted[:, None]
        found = np.where(is_wanted.any(axis=1), (logits * is_wanted).sum(axis=1), np.minimum(expected, logits[:, -1]))
        return relative_error(found, expected)
