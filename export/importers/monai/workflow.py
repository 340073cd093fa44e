"""A trusted bundle's inference workflow, as a model."""

from pathlib import Path
from typing import Any

from export.importers.assemble import Imported
from export.importers.monai.config import Config, explained, running_in
from export.importers.monai.files import licence_of, read_config
from export.importers.monai.inferers import window_of
from export.importers.monai.metadata import Metadata
from export.importers.monai.network import Network, find_weights
from export.importers.monai.postprocessing import BLURRED_LABELS, Postprocessing
from export.importers.monai.preprocessing import Preprocessing
from export.importers.monai.translation import transforms_in
from export.importers.onnx.graph import FixedGraph, Layout
from runtime.errors import ModelError
from runtime.model.checks import require
from runtime.model.patches import Part, Patches, Window
from runtime.model.spec import CleanUp, ModelSpec

UNKNOWN_ORIENTATION = (
    "the bundle takes each file as it is stored. Like MONAI, this model assumes that a file has the orientation of the"
    " training files, and may otherwise swap left and right. For DICOM, or to be safe, import with --orientation or"
    " --training-scan"
)
OVERLAPPING = "the bundle's classes may overlap, but a mask has one label for each voxel: the last class that is found"
NEAREST_RESIZING = "MONAI's way back from Resized shifts a mask by half a voxel of the network's; this model's does not"
# Where the evaluator gets each entry, and the names that it usually has.
_ENTRIES = {
    "network": (("network",), ("network", "network_def")),
    "preprocessing": (("val_data_loader", "dataset", "transform"), ("preprocessing",)),
    "inferer": (("inferer",), ("inferer",)),
    "postprocessing": (("postprocessing",), ("postprocessing",)),
}


def translated(path: Path, *, name: str, checkpoint: str | None, orientation: str | None, insists: bool) -> Imported:
    """A user who `insists` on an `orientation` is told if the bundle has another."""
    root = path.parents[1]
    with running_in(root), explained("config or metadata is not laid out as MONAI's are"):
        metadata, config = Metadata(root), Config(read_config(path), root)
        entries = _entries(config)
        channels = metadata.channels(getattr(entries["network"], "arguments", {}).get("in_channels"))
        transforms = list(transforms_in(entries["preprocessing"]))
        before = Preprocessing(transforms, len(channels))
        if insists and before.orientation and orientation not in (None, before.orientation):
            raise ModelError(f"the bundle turns every scan to {before.orientation}, so it takes no --orientation")
        window, flat = window_of(entries["inferer"], before.steps)
        weights, keys = find_weights(config, root, checkpoint)
        network, layout = Network(entries["network"], weights, keys), Layout(len(channels), window.size, flat)
        graph = FixedGraph(network.exported(layout), layout)
        after = Postprocessing(
            list(transforms_in(entries["postprocessing"])),
            classes=graph.classes,
            activated=graph.activation,
            has_background=metadata.has_background and metadata.class_count() == graph.classes,
            preprocessing=transforms,
        )
    patches, largest_of = _patches(before, after, window, graph, orientation=before.orientation or orientation)
    spec = ModelSpec.imported(
        name=name,
        labels=metadata.labels(after.order, after.values),
        channels=channels,
        patches=patches,
        threshold=after.threshold,
        clean_up=CleanUp(largest_of=largest_of),
    )
    title = " ".join(filter(None, (metadata.text("name") or name, metadata.text("version"))))
    stated = {"Intended use": metadata.text("intended_use"), "Training data": metadata.text("data_source")}
    return Imported(
        spec=spec,
        networks=[graph.converted(network.run, after.order)],
        origin=f"MONAI bundle: {title}, by {metadata.text('authors') or 'unnamed authors'}",
        licence=licence_of(root) or metadata.text("copyright") or None,
        facts={
            "Network": f"{type(network.inner).__name__}, with the weights of {weights.name}",
            "Patch": " x ".join(map(str, layout.extent)),
            "Orientation": patches.orientation or "each file's own",
            **{heading: text for heading, text in stated.items() if text},
        },
        notes=_notes(before, after, patches),
    )


def _entries(config: Config) -> dict[str, Any]:
    """As the evaluator is given them. Its data, which the user need not have, is never evaluated."""
    evaluator = config.find("evaluator") or next(iter(config.keys_of("SupervisedEvaluator")), None)
    if evaluator:
        kind = config.target_of(evaluator)
        require(kind == "SupervisedEvaluator", f"the evaluator {kind} cannot be imported")
        for hook in ("prepare_batch", "iteration_update"):
            require(not config.find(evaluator, hook), f"an evaluator with its own {hook} cannot be imported")
    entries = {}
    for role, (path, usual) in _ENTRIES.items():
        is_needed = role in ("network", "preprocessing")
        key = config.find(evaluator, *path) if evaluator else None
        if is_needed or not evaluator:
            key = key or next(filter(None, map(config.find, usual)), None)
        require(key or not is_needed, f"the bundle's config has no {role}")
        entries[role] = config.value(key)
    return entries


def _patches(
    before: Preprocessing, after: Postprocessing, window: Window, graph: FixedGraph, *, orientation: str | None
) -> tuple[Patches, tuple[tuple[int, ...], ...]]:
    """Also the groups of labels that keep their largest piece on the scan's grid."""
    assert after.choice
    resampling, steps = before.resampling, tuple(before.steps)
    is_linear = resampling and resampling.method == "linear" and after.interpolated in ("logits", "probabilities")
    is_on_own_grid = resampling and not is_linear
    part = Part(
        window=window,
        values=tuple(after.values),
        steps=() if is_on_own_grid else steps,
        activation=after.choice,
        interpolate="probabilities" if graph.activation or (is_linear and after.interpolated != "logits") else "logits",
        features=graph.features,
        activated=bool(graph.activation),
    )
    if not is_on_own_grid:
        return Patches((part,), orientation), (*after.largest_before, *after.largest_after)
    return Patches((part,), orientation, steps, largest_of=tuple(after.largest_before)), tuple(after.largest_after)


def _notes(before: Preprocessing, after: Postprocessing, patches: Patches) -> tuple[str, ...]:
    resampling = before.resampling
    applying = {
        UNKNOWN_ORIENTATION: not patches.orientation,
        BLURRED_LABELS: after.interpolated == "labels" and resampling and resampling.method == "linear",
        NEAREST_RESIZING: not after.interpolated and resampling and any(resampling.size),
        OVERLAPPING: after.overlaps,
    }
    return (*before.notes, *(note for note, applies in applying.items() if applies))
