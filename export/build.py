"""`python -m export.build`: a trained network to a verified model file, and to a TensorRT engine."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from export.card import describe, with_lineage
from export.checkpoint import Checkpoint
from export.convert import PRECISIONS, from_model, to_model_file
from export.int8 import try_int8
from export.labelled.dataset import Dataset, scans_in
from export.limits import measure_limits, spread
from export.networks import ARCHITECTURES, Network, NetworkConfig
from export.shortcuts import try_shortcuts
from export.untrained import CARD, untrained
from runtime.backends import has_nvidia_driver, open_backend
from runtime.backends.base import blamed_on, largest_plane
from runtime.backends.tensorrt.engine import build_engine, import_tensorrt
from runtime.errors import BackendError, ModelError
from runtime.model.file import Model, with_int8
from runtime.model.limits import card_with_limits
from runtime.model.spec import ModelSpec
from runtime.readers import read_scan
from runtime.support.command import positive_integer, run_command
from runtime.support.files import atomic_output, check_output

SHIPPED_WEIGHTS = {"dense_unet3d": "brain", "sensor3d": "liver"}
SHORTCUT_CASES = 8
SIZES = ("width", "depth", "keep", "classes")
# An engine that is built away from its GPU is planned for a card of the GTX 1080 Ti's class.
ASSUMED_GPU_BYTES = 8 * 2**30


class Source(NamedTuple):
    """What to export: from a `model` file, or from a `run`'s checkpoint."""

    network: Network
    config: NetworkConfig
    spec: ModelSpec
    card: str
    model: Model | None = None
    run: Checkpoint | None = None


def main(argv: Sequence[str] | None = None, prog: str = "python -m export.build") -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument("--arch", choices=ARCHITECTURES, help="alone, takes that architecture's shipped weights")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--checkpoint", type=Path, help="a checkpoint of train.fit, or a .slabseg file")
    source.add_argument("--random-weights", action="store_true", help="the paper's size, untrained: for timing only")
    for size in SIZES:
        parser.add_argument(f"--{size}", type=positive_integer, help="with --random-weights")
    parser.add_argument("--card", type=Path, help="a UTF-8 Markdown file to store as the model's card")
    parser.add_argument("--int8", type=Path, metavar="DATA", help="try INT8 for CPUs on this folder's training cases")
    parser.add_argument("--limits", type=Path, metavar="DATA", help="measure what is plausible on this folder's cases")
    parser.add_argument(
        "--no-organ", type=Path, metavar="FOLDER", help="with --limits: unseen scans without the labels"
    )
    parser.add_argument("--shortcuts", type=Path, metavar="DATA", help="try leaving work out, on this folder's cases")
    parser.add_argument("-o", "--output", type=Path, help="the model file (default: ARCH.slabseg)")
    parser.add_argument("--onnx", type=Path, help="also write a plain ONNX graph, for other tools")
    parser.add_argument("--onnx-precision", choices=PRECISIONS, default="fp32")
    parser.add_argument("--no-engine", action="store_true", help="do not compile a TensorRT engine")
    return run_command(parser, _build, argv)


def _build(arguments: argparse.Namespace) -> None:
    network, config, spec, card, source, run = _source(arguments)
    if arguments.card:
        try:
            card = arguments.card.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise ModelError(f"the card {arguments.card} is not UTF-8 text") from error
        card = with_lineage(card, run) if run else card
    inputs = [path for path in (arguments.checkpoint, arguments.card) if path]
    output = check_output(arguments.output or f"{config.arch}.slabseg", inputs)
    if output.suffix != ".slabseg" or (arguments.onnx and check_output(arguments.onnx, inputs).suffix != ".onnx"):
        raise ModelError("the model file's name must end in .slabseg, and a plain graph's in .onnx")
    if arguments.no_organ and (not arguments.limits or len(spec.inputs) > 1):
        raise ModelError("--no-organ goes with --limits, for a model with one channel")
    dataset = Dataset.open(arguments.int8) if arguments.int8 else None
    if arguments.shortcuts or arguments.limits:
        validation = run.run["cases"]["validation"] if run else ()
        spec = _measured(Model.from_bytes(to_model_file(network, config, spec, card)[0]), arguments, validation)
    data = verified_bytes(network, config, spec, card)
    model = Model.from_bytes(data)
    # Ranges belong to a graph's tensors, so they carry over only while the graph is the same.
    ranges = source.int8 if source and source.members["fp32.onnx"] == model.members["fp32.onnx"] else {}
    if dataset:
        ranges, verdict = try_int8(model, dataset)
        print(verdict)
    write_file(output, data := with_int8(data, ranges))
    model = Model.from_bytes(data)
    if arguments.onnx:
        write_file(arguments.onnx, model.graph(arguments.onnx_precision).SerializeToString())
    if not arguments.no_engine:
        _compile(model, output.with_suffix(".engine"))


def verified_bytes(network: Network, config: NetworkConfig, spec: ModelSpec, card: str) -> bytes:
    data, measured = to_model_file(network, config, spec, card_with_limits(card, spec.limits, spec.labels))
    print(
        f"against PyTorch: FP32 within {measured['fp32']:.1e}, FP16 within {measured['fp16']:.2%} of the logits' range;"
        f" largest activation {measured['activation']:.3g}"
    )
    return data


def _measured(model: Model, arguments: argparse.Namespace, validation: Sequence[str]) -> ModelSpec:
    """Limits come from the run's `validation` cases where there are any: a network is surer of those it trained on."""
    spec = model.spec
    with closing(open_backend(model)) as backend:
        if arguments.shortcuts:
            dataset = Dataset.open(arguments.shortcuts)
            scans = [dataset.read(case)[0] for case in spread(dataset.cases(), SHORTCUT_CASES)]
            shortcuts, verdict = try_shortcuts(spec, backend, scans)
            spec = replace(spec, shortcuts=shortcuts)
            print(verdict)
        if arguments.limits:
            dataset = Dataset.open(arguments.limits)
            if len(dataset.labels) != len(spec.labels):
                raise ModelError(f"{dataset.folder} has {len(dataset.labels)} labels, and the model {len(spec.labels)}")
            cases = [case for case in dataset.cases() if case.name in validation] or dataset.cases()
            empty = map(read_scan, scans_in(arguments.no_organ).values() if arguments.no_organ else ())
            spec = replace(spec, limits=measure_limits(spec, backend, dataset, cases, no_organ=empty))
    return spec


def _source(arguments: argparse.Namespace) -> Source:
    sizes = {size: getattr(arguments, size) for size in SIZES if getattr(arguments, size)}
    if not arguments.arch and not arguments.checkpoint:
        raise ModelError("name an --arch or a --checkpoint")
    if arguments.random_weights:
        return Source(*untrained(arguments.arch, **sizes), CARD)
    if sizes:
        raise ModelError(f"--{next(iter(sizes))} goes with --random-weights: trained weights fix their own sizes")
    if not arguments.checkpoint and arguments.arch not in SHIPPED_WEIGHTS:
        raise ModelError(
            f"no {arguments.arch} weights are shipped; give a --checkpoint, or --random-weights for timing"
        )
    if arguments.checkpoint and arguments.checkpoint.suffix != ".slabseg":
        run = Checkpoint.load(arguments.checkpoint)
        source = Source(run.network(), run.config, run.spec, describe(run), run=run)
    else:
        model = Model.load(arguments.checkpoint or SHIPPED_WEIGHTS[arguments.arch])
        source = Source(*from_model(model), model.spec, model.card, model)
    if arguments.arch not in (None, source.config.arch):
        raise ModelError(f"{arguments.checkpoint} holds a {source.config.arch}, not a {arguments.arch}")
    return source


def _compile(model: Model, path: Path) -> None:
    try:
        library = import_tensorrt()
    except BackendError:
        print("no engine: install slabseg's [tensorrt] extra (needs a GPU) or [rtx] extra (builds anywhere) to get one")
        return
    if has_nvidia_driver():
        open_backend(model, "tensorrt").close()
        print("the FP16 engine for this GPU is built, verified and cached")
    elif library.__name__ == "tensorrt_rtx":
        with blamed_on("tensorrt"):
            write_file(
                path, build_engine(library, model, largest_plane(model, ASSUMED_GPU_BYTES, 2), for_this_gpu=False)
            )
    else:
        print("no engine: TensorRT needs a GPU to build one, which it will do on first use; the [rtx] extra needs none")


def write_file(path: Path, data: bytes) -> None:
    with atomic_output(path) as partial:
        partial.write_bytes(data)
    print(f"wrote {path} ({len(data) / 1e6:.1f} MB)")


if __name__ == "__main__":
    raise SystemExit(main())
