"""Turn another tool's model into a model file that gives the same masks, with no PyTorch."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from export.importers import totalsegmentator
from export.importers.assemble import Imported, assemble
from export.importers.monai import bundle as monai
from export.importers.nnunet import results as nnunet
from export.importers.onnx import described as onnx
from runtime.errors import ModelError
from runtime.pipeline.patches.orientation import orientation_of
from runtime.readers import read_scan
from runtime.support.command import run_command
from runtime.support.files import atomic_output, check_output
from runtime.support.terminal import say


class Importer(NamedTuple):
    """`options` are those that it heeds beyond the common ones, by their names in the parsed arguments."""

    takes: str
    recognises: Callable[[argparse.Namespace], bool]
    convert: Callable[[argparse.Namespace], Imported]
    options: tuple[str, ...]


# The first that recognises the source converts it.
IMPORTERS = (
    Importer(
        takes="TotalSegmentator's weights, with --task",
        recognises=totalsegmentator.recognises,
        convert=totalsegmentator.convert,
        options=("task", "fast"),
    ),
    Importer(
        takes="an .onnx file, with --describe",
        recognises=onnx.recognises,
        convert=onnx.convert,
        options=("describe",),
    ),
    Importer(
        takes="a MONAI bundle's folder or zip",
        recognises=monai.recognises,
        convert=monai.convert,
        options=("trust_bundle", "checkpoint", "orientation", "training_scan"),
    ),
    Importer(
        takes="an nnU-Net v2 results folder or zip",
        recognises=nnunet.recognises,
        convert=nnunet.convert,
        options=("configuration", "folds", "checkpoint", "no_mirroring", "orientation", "training_scan"),
    ),
)


def main(argv: Sequence[str] | None = None, prog: str = "slabseg import") -> int:
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    add = parser.add_argument
    add("source", type=Path, help="; or ".join(importer.takes for importer in IMPORTERS))
    add("-o", "--output", type=Path, required=True, metavar="MODEL.slabseg")
    add("--name", help="the model's name in outputs (default: its source's)")
    add("--licence", metavar="TEXT", help="the weights' licence, for the model's card")
    add("--checkpoint", metavar="NAME", help="another file of weights: in each nnU-Net fold, or a bundle's models")
    stored = parser.add_mutually_exclusive_group().add_argument
    stored("--orientation", type=str.upper, metavar="RAS", help="the sides to which the training files' axes run")
    stored("--training-scan", type=Path, metavar="FILE", help="find that orientation from one of those files")
    add = parser.add_argument_group("nnU-Net").add_argument
    add("--configuration", metavar="NAME", help="such as 3d_fullres, where the source holds several")
    add("--folds", nargs="+", metavar="N", help="numbers, or all (default: every numbered fold)")
    add("--no-mirroring", action="store_true", help="up to 8 times as fast, as nnU-Net's --disable_tta")
    add = parser.add_argument_group("TotalSegmentator").add_argument
    add("--task", choices=totalsegmentator.TASKS)
    add("--fast", action="store_true", help="the task's 3 mm model")
    add = parser.add_argument_group("MONAI and ONNX").add_argument
    add("--trust-bundle", action="store_true", help="let the Python in a bundle's config and scripts run")
    add("--describe", type=Path, metavar="FILE.toml", help="an ONNX network's labels, and how scans are prepared")
    return run_command(parser, _import, argv)


def _import(arguments: argparse.Namespace) -> None:
    output = check_output(arguments.output, [arguments.source] if arguments.source.is_file() else [])
    if output.suffix != ".slabseg":
        raise ModelError("the model file's name must end in .slabseg")
    importer = _choose(arguments)
    if arguments.training_scan:
        arguments.orientation = orientation_of(read_scan(arguments.training_scan))
    imported = importer.convert(arguments)
    spec = replace(imported.spec, name=arguments.name or imported.spec.name)
    data, error = assemble(replace(imported, spec=spec, licence=arguments.licence or imported.licence))
    with atomic_output(output) as partial:
        partial.write_bytes(data)
    say(f"{spec.name}: {len(spec.labels)} label(s), from {', '.join(spec.channel_names)}")
    for heading, fact in imported.facts.items():
        say(f"{heading}: {fact}")
    say(f"against the source network: within {error:.1e} of the outputs' range")
    say(f"wrote {output} ({len(data) / 1e6:.1f} MB)")
    for note in imported.notes:
        say(f"warning: {note}", to_stderr=True)


def _choose(arguments: argparse.Namespace) -> Importer:
    if not arguments.source.exists():
        raise ModelError(f"{arguments.source} does not exist")
    chosen = next((importer for importer in IMPORTERS if importer.recognises(arguments)), None)
    if not chosen:
        raise ModelError(f"{arguments.source} is none of these: {'; '.join(importer.takes for importer in IMPORTERS)}")
    for option in (option for importer in IMPORTERS for option in importer.options):
        if getattr(arguments, option) and option not in chosen.options:
            raise ModelError(f"--{option.replace('_', '-')} does not apply to {chosen.takes}")
    return chosen


if __name__ == "__main__":
    raise SystemExit(main())
