"""`slabseg segment`."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from runtime.errors import ImplausibleError, ScanError, SegmentationError
from runtime.support.command import MODEL_HELP, Commands, add_backend_options, backend_options, positive_number
from runtime.support.optional import import_without
from runtime.support.terminal import say
from runtime.writers import check_outputs, check_path
from runtime.writers.kinds import KINDS
from runtime.writers.options import add_output_options, output_options

if TYPE_CHECKING:
    from runtime.result import Result
    from runtime.scan import Scan


def add_command(commands: Commands) -> None:
    add_options(commands.add_parser("segment", help="segment one scan"))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=segment)
    parser.add_argument(
        "inputs",
        type=Path,
        nargs="+",
        metavar="INPUT",
        help="a volume file, or a DICOM folder, zip or file; several are one model's channels, in its order",
    )
    parser.add_argument("--model", required=True, action="append", help=f"{MODEL_HELP}; may be repeated")
    parser.add_argument("--labels", nargs="+", action="extend", metavar="NAME", help="only these of the labels")
    parser.add_argument("--accept-implausible", action="store_true", help="write a mask that would be refused, marked")
    parser.add_argument("--json", action="store_true", help="print the report, or the refusal, as JSON")
    add_backend_options(parser)
    parser.add_argument("--series", metavar="KEY", action="append", help="which volume, where an input holds several")
    parser.add_argument("--spacing", type=positive_number, nargs=3, metavar=("X", "Y", "Z"), help="mm, for PNG stacks")
    parser.add_argument("--slices", type=slice_range, metavar="A:B", help="only slices A to B-1, counted from 0")
    outputs = parser.add_argument_group("outputs", "Without any, only the volumes are printed.")
    for name, kind in KINDS.items():
        flags = ("-o", "--output") if name == "mask" else (f"--{name.replace('_', '-')}",)
        outputs.add_argument(*flags, dest=name, metavar=f"FILE{kind.usual_ending}", help=kind.about)
    add_output_options(parser)


def slice_range(text: str) -> slice:
    start, stop = (int(bound) if bound else None for bound in text.split(":"))
    return slice(start, stop)


def segment(arguments: argparse.Namespace) -> None:
    try:
        _segment_and_save(arguments)
    except (SegmentationError, OSError) as error:
        if arguments.json:
            say(json.dumps(_refusal(error), indent=2))
        raise


def _segment_and_save(arguments: argparse.Namespace) -> None:
    started = time.perf_counter()
    outputs = {name: path for name in KINDS if (path := getattr(arguments, name))}
    for name, path in outputs.items():
        check_path(name, path, [Path(model) for model in arguments.model])
    options = output_options(arguments)
    result = _run(arguments, outputs).with_options(options)
    result.timings["total"] = time.perf_counter() - started
    is_refused = bool(result.reasons) and not arguments.accept_implausible
    for name, path in outputs.items():
        if not is_refused or KINDS[name].for_review:
            result.save_as(name, path)
            say(f"wrote {path}", to_stderr=arguments.json)
    if is_refused:
        raise ImplausibleError(result.reasons, result)
    for warning in result.warnings:
        say(f"warning: {warning}", to_stderr=True)
    if arguments.json:
        say(json.dumps(result.report(), indent=2))
        return
    for organ in result.organs:
        if organ.voxels or len(result.organs) == 1:  # One warning lists the absent ones.
            say(f"{organ.name}: {organ.voxels * result.scan.voxel_ml:.1f} ml")
    say(f"{time.perf_counter() - started:.1f} s with {result.backend} on {result.device} in {result.precision}")


def _run(arguments: argparse.Namespace, outputs: dict[str, str]) -> "Result":
    """The scans are read while the libraries and models load."""
    if any(".nii" in Path(path).name.lower() for path in (*arguments.inputs, *outputs.values())):
        import_without("nibabel", "pydicom")  # It would spend a quarter of a second on DICOM support that we don't use.
    reading = _start_reading(arguments)
    import_without("numba.np.arraymath", "scipy.linalg")  # It would load a BLAS that no kernel calls.
    from runtime.cli._first_run import announcing_compilation
    from runtime.segmenter import Segmenter, load_models

    models = load_models(arguments.model)
    channels = models[0].spec.channel_names
    if len(arguments.inputs) != len(channels):
        wanted = f"{len(channels)} inputs, in this order: {', '.join(channels)}" if channels[1:] else "one input"
        raise ScanError(f"the {models[0].spec.name} model takes {wanted}")
    if reading.done():
        reading.result()  # Opening a GPU can take minutes, which a scan that cannot be read should not wait for.
    with announcing_compilation(), Segmenter(models, **backend_options(arguments)) as segmenter:
        scans, seconds = reading.result()
        for scan in scans:
            check_outputs(scan, outputs)
        result = segmenter.segment(
            scans if channels[1:] else scans[0],
            labels=arguments.labels,
            slices=arguments.slices,
            probabilities=any(KINDS[name].needs_probabilities for name in outputs),
            accept_implausible=True,
            progress=_show_progress if sys.stderr and sys.stderr.isatty() else None,
        )
    result.timings["read"] = seconds
    return result


def _start_reading(arguments: argparse.Namespace) -> "Future[tuple[list[Scan], float]]":
    from runtime.readers import read_scan

    series: Sequence[str | None] = arguments.series or [None] * len(arguments.inputs)
    if len(series) != len(arguments.inputs):
        raise ScanError("give --series once for each input, or not at all")

    def read() -> "tuple[list[Scan], float]":
        started = time.perf_counter()
        scans = [
            read_scan(path, series=key, spacing=arguments.spacing, threads=arguments.threads)
            for path, key in zip(arguments.inputs, series, strict=True)
        ]
        return scans, time.perf_counter() - started

    reader = ThreadPoolExecutor(1)
    reading = reader.submit(read)
    reader.shutdown(wait=False)
    return reading


def _refusal(error: Exception) -> dict[str, Any]:
    refusal: dict[str, Any] = {"code": getattr(error, "code", SegmentationError.code), "message": str(error)}
    if isinstance(error, ImplausibleError):
        refusal["reasons"] = [{"code": reason.code, "message": reason} for reason in error.reasons]
    return {"error": refusal}


def _show_progress(share: float) -> None:
    # Spaces, since an older Windows console would print an escape code as it is.
    with suppress(OSError):
        print(f"\r{'':16}\r" if share == 1 else f"\rsegmenting {share:.0%}", end="", file=sys.stderr, flush=True)
