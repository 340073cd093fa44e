"""What every importer ends with: check each graph against its source network, and pack the model file."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper
from scipy.ndimage import gaussian_filter

from runtime.backends.base import blamed_on
from runtime.backends.network import sampled
from runtime.backends.openvino import import_openvino
from runtime.errors import ModelError
from runtime.model.archive import npy_bytes
from runtime.model.file import INPUT, OUTPUT, pack_members, relative_error
from runtime.model.imported import member_names, tiled
from runtime.model.limits import card_with_limits
from runtime.model.patch_graph import checked
from runtime.model.patches import Part
from runtime.model.spec import ModelSpec

# Of the outputs' range. Norms sum millions of values, and libraries differ in the order.
TOLERANCE = 3e-3
PROBE_TILE = (23, 29, 31)


@dataclass(frozen=True)
class Converted:
    """A `graph` from float32 [1, channels, *patch] to [1, outputs, *patch], under any names, at opset 17.

    `source` computes the same with the network that the graph was made from. Where the part has `features`, the `head`
    is [classes, features + 1]: each class's weights, and then its bias. `source` may then return the classes instead.
    """

    graph: onnx.ModelProto
    source: Callable[[np.ndarray], np.ndarray]
    head: np.ndarray | None = None


@dataclass(frozen=True)
class Imported:
    """What an importer returns. The `networks` follow the spec's parts and folds, and may be made one at a time.

    `facts` are the card's lines, by heading. They hold no paths. `notes` tell the user what was assumed.
    """

    spec: ModelSpec
    networks: Iterable[Converted]
    origin: str
    licence: str | None
    facts: Mapping[str, str]
    notes: tuple[str, ...] = ()


def assemble(imported: Imported) -> tuple[bytes, float]:
    """The bytes of the model file, and the largest error of its graphs."""
    spec, members, errors = imported.spec, {}, []
    assert spec.patches
    tile = _probe_tile(len(spec.inputs))
    for number, (owner, network) in enumerate(zip(spec.patches.owners, imported.networks, strict=True)):
        part = spec.patches.parts[owner]
        probe = tiled(tile, (len(spec.inputs), *part.window.size))[None]
        graph = _finished(network.graph, part, probe.shape[1:])
        expected = np.moveaxis(network.source(probe)[0], 0, 3)
        found = _output_of(graph, probe)
        if network.head is not None and expected.shape != found.shape:
            errors.append(relative_error(found @ network.head[:, :-1].T + network.head[:, -1], expected))
            expected = found
        else:
            errors.append(relative_error(found, expected))
        if not errors[-1] <= TOLERANCE:
            raise ModelError(f"the graph differs from its source network by {errors[-1]:.2g} of its outputs' range")
        arrays = {"probe": tile, "reference": sampled(expected), "head": network.head}
        for kind, name in member_names(number, has_head=part.features > 0).items():
            members[name] = graph if kind == "graph" else npy_bytes(np.asarray(arrays[kind]))
    return pack_members(spec, _card(imported, max(errors)), members), max(errors)


def _probe_tile(channels: int) -> np.ndarray:
    """Smooth shapes with some noise, of about the spread that normalised scans have."""
    random = np.random.default_rng(0)
    smooth = gaussian_filter(random.standard_normal((channels, *PROBE_TILE)), (0, 3, 3, 3))
    return (smooth / smooth.std() + random.normal(0, 0.1, smooth.shape)).astype(np.float16)


def _finished(model: onnx.ModelProto, part: Part, input_shape: tuple[int, ...]) -> bytes:
    """With our names at its ends and its channels last, and checked as the runtime will check it."""
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [value.name for value in graph.input if value.name not in constants]
    if len(inputs) != 1 or len(graph.output) != 1:
        raise ModelError(f"a network takes one tensor and returns one, not {len(inputs)} and {len(graph.output)}")
    names = {INPUT: f"{INPUT}_inner", OUTPUT: f"{OUTPUT}_inner", inputs[0]: INPUT}
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    last = names.get(graph.output[0].name, graph.output[0].name)
    graph.node.append(helper.make_node("Transpose", [last], [OUTPUT], perm=(0, 2, 3, 4, 1)))
    ends = {INPUT: input_shape, OUTPUT: (*part.window.size, part.outputs)}
    for values, (name, shape) in zip((graph.input, graph.output), ends.items(), strict=True):
        del values[:]
        values.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, *shape)))
    try:
        checked(serialised := model.SerializeToString(), ends)
    except (ValueError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"this network cannot be imported: {error}") from error
    return serialised


def _output_of(graph: bytes, probe: np.ndarray) -> np.ndarray:
    with blamed_on("openvino"):
        core = import_openvino().Core()
        compiled = core.compile_model(core.read_model(graph), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        return compiled(probe)[0][0]


def _card(imported: Imported, error: float) -> str:
    spec = imported.spec
    facts = {
        "Origin": imported.origin,
        "Licence": imported.licence or "not stated by the source; ask its makers before you use or share it",
        "Channels": ", ".join(spec.channel_names),
        **imported.facts,
        "Check": f"each graph is within {error:.1e} of its source network, as a share of the outputs' range",
    }
    lines = "".join(f"- {heading}: {' '.join(text.split())}\n" for heading, text in facts.items())
    card = (
        f"# {spec.name}\n\nAn imported model, whose accuracy is its makers' to state. It is not a medical device.\n\n"
    )
    return card_with_limits(card + lines, None, spec.labels)
