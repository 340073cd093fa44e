"""An ONNX file and its description, as a model."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import onnx

from export.importers.assemble import Imported
from export.importers.onnx.description import Description, read_description
from export.importers.onnx.graph import FixedGraph, Layout, only_input
from export.importers.onnx.pipelines import steps_of, window_of
from runtime.backends.base import blamed_on
from runtime.backends.openvino import import_openvino
from runtime.errors import ModelError
from runtime.model.checks import require
from runtime.model.patch_graph import shape_of
from runtime.model.patches import Part, Patches
from runtime.model.spec import Channel, CleanUp, ModelSpec

Item = TypeVar("Item")


def recognises(arguments: argparse.Namespace) -> bool:
    return arguments.source.is_file() and (arguments.source.suffix.lower() == ".onnx" or bool(arguments.describe))


def convert(arguments: argparse.Namespace) -> Imported:
    model = _load(arguments.source)
    if not arguments.describe:
        raise ModelError(
            "an ONNX file does not say how scans are prepared for it, so give --describe FILE.toml, with its labels,"
            f" modality, orientation, axes, spacing and [intensity]. It takes the shape {_stated_shape(model)}"
        )
    description = read_description(arguments.describe)
    try:
        return _described(model, description, arguments.source)
    except ModelError as error:
        raise ModelError(f"{arguments.source.name}, as {arguments.describe} describes it: {error}") from error


def _described(model: onnx.ModelProto, description: Description, source: Path) -> Imported:
    layout = _layout(model, description)
    graph = FixedGraph(model, layout)
    activation, values, labels = _classes(description, graph)
    rules = [table.rule() for table in _for_each(description.intensity, layout.channels, "[intensity]")]
    steps, by_scores = steps_of(description, layout, rules), description.resample_back == "scores"
    activated = description.probabilities or bool(graph.activation)
    part = Part(
        window=window_of(description, layout, activated=activated),
        values=values,
        steps=steps if by_scores else (),
        activation=activation,
        interpolate="probabilities" if activated or description.pipeline == "monai" else "logits",
        features=graph.features,
        activated=activated,
    )
    spec = ModelSpec.imported(
        name=description.name or source.stem,
        labels=labels,
        channels=_channels(description, layout.channels),
        patches=Patches((part,), orientation=description.orientation, steps=() if by_scores else steps),
        threshold=description.threshold,
        clean_up=CleanUp(largest_of=tuple((value,) for value in labels if description.keep_largest)),
    )
    spacing = description.spacing and " x ".join(f"{mm:g}" for mm in description.spacing) + " mm"
    return Imported(
        spec=spec,
        networks=[graph.converted(lambda patch: _run(model, patch))],
        origin=description.origin or f"the ONNX network {source.name}",
        licence=description.licence,
        facts={
            "Orientation": f"{description.orientation}, with the axes {description.axes}",
            "Spacing": spacing or ("resized to one patch" if description.resize else "each scan's own"),
            "Patch": f"{' x '.join(map(str, layout.extent))}, overlapping by {description.overlap:g}",
            "Pipeline": f"{description.pipeline}, with a {activation}",
        },
    )


def _load(path: Path) -> onnx.ModelProto:
    """ONNX itself keeps weights that are stored beside the file from lying outside its folder."""
    try:
        model = onnx.load(path, format="protobuf")
    except (OSError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(f"{path} is damaged, incomplete or no ONNX file: {error}") from error
    require(model.graph.output and model.opset_import, f"{path} holds no ONNX network")
    return model


def _stated_shape(model: onnx.ModelProto) -> str:
    return f"[{', '.join(str(size) if size > 0 else 'any' for size in shape_of(only_input(model)))}]"


def _layout(model: onnx.ModelProto, description: Description) -> Layout:
    """The sizes that the network fixes, and the description's for the rest."""
    axes, source = description.spatial, only_input(model)
    stated = [max(size, 0) for size in shape_of(source)]
    if not source.type.tensor_type.HasField("shape"):
        stated = [0] * (len(axes) + 2)
    takes, is_last = f"the network takes the shape {_stated_shape(model)}", description.axes.endswith("c")
    require(len(stated) == len(axes) + 2, f"{takes}, which is not a batch, channels and the axes {axes}")
    count, *fixed = (stated[-1], *stated[1:-1]) if is_last else stated[1:]
    require(count <= 16, f"{takes}, and so {count} channels; axes ends in c if, and only if, the channels come last")
    require(stated[0] <= 1, f"{takes}; export it for a batch of 1, or of any size")
    require(description.patch or all(fixed), f"{takes}, so patch must give the size that it was trained on")
    size = _for_each(description.patch, len(axes), "patch") if description.patch else fixed
    require(all(own in (0, given) for own, given in zip(fixed, size, strict=True)), f"{takes}, but patch is {size}")
    count = count or max(map(len, (description.channels or (), description.intensity, description.modality)))
    layout = Layout(count, tuple(size), channels_last=is_last)
    return layout if len(axes) == 3 else replace(layout, size=(1, *size), flat=0)


def _classes(
    description: Description, graph: FixedGraph
) -> tuple[Literal["softmax", "sigmoid"], tuple[int, ...], dict[int, str]]:
    """The activation, each class's mask value, and the names of the values."""
    names, stated = description.labels, description.activation
    has_background = names[0].lower() == "background"
    names = names[has_background:]
    require(
        not stated or graph.activation in (None, stated), f"the network ends in a {graph.activation}, not a {stated}"
    )
    is_sigmoid = (stated or graph.activation or ("sigmoid" if graph.classes == 1 else "softmax")) == "sigmoid"
    require(is_sigmoid or graph.classes > 1, "a softmax needs two classes, but the network returns one")
    require(is_sigmoid or "threshold" not in description.model_fields_set, "a softmax takes no threshold")
    background = (0,) * (not is_sigmoid or (has_background and graph.classes > len(names)))
    if len(background) + len(names) != graph.classes:
        hint = ', or activation = "sigmoid" if it has no background class' * (len(names) == graph.classes)
        raise ModelError(
            f"the network returns {graph.classes} class(es), so it needs {graph.classes - len(background)} label(s)"
            f" besides the background, not {len(names)}{hint}"
        )
    values = description.values or range(1, len(names) + 1)
    require(len(set(values)) == len(values) == len(names), f"values needs {len(names)} different numbers")
    return "sigmoid" if is_sigmoid else "softmax", (*background, *values), dict(zip(values, names, strict=True))


def _channels(description: Description, count: int) -> tuple[Channel, ...]:
    modalities = _for_each(description.modality, count, "modality")
    names = description.channels or (modalities if count == 1 else [])
    require(len(names) == count, f"the network takes {count} channel(s), so channels needs as many names")
    return tuple(map(Channel, names, modalities))


def _for_each(given: Sequence[Item], count: int, key: str) -> list[Item]:
    require(len(given) in (1, count), f"{key} is given {len(given)} times, for {count} channel(s)")
    return list(given) * (count // len(given))


def _run(model: onnx.ModelProto, patch: np.ndarray) -> Any:
    """The graph as it came."""
    with blamed_on("openvino"):
        core = import_openvino().Core()
        network = core.read_model(model.SerializeToString())
        network.reshape(list(patch.shape))
        return core.compile_model(network, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(patch)[0]
