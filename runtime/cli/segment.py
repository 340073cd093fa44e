"""`slabseg segment`."""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runtime.support.command import MODEL_HELP, Commands, add_backend_options, backend_options, positive_number
from runtime.support.files import check_output
from runtime.support.optional import import_without
from runtime.support.terminal import say
from runtime.writers import check_outputs
from runtime.writers.kinds import KINDS


def add_command(commands: Commands) -> None:
    add_options(commands.add_parser("segment", help="segment one scan"))


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=segment, usage_error=parser.error)
    parser.add_argument("input", type=Path, help="a NIfTI, NRRD or MetaImage file; a DICOM folder, zip or file")
    parser.add_argument("--model", required=True, help=MODEL_HELP)
    add_backend_options(parser)
    parser.add_argument("--series", metavar="KEY", help="which volume, where the input holds several")
    parser.add_argument("--spacing", type=positive_number, nargs=3, metavar=("X", "Y", "Z"), help="mm, for PNG stacks")
    parser.add_argument("--slices", type=slice_range, metavar="A:B", help="only slices A to B-1, counted from 0")
    for name, kind in KINDS.items():
        flags = ("-o", "--output") if name == "mask" else (f"--{name.replace('_', '-')}",)
        parser.add_argument(*flags, dest=name, metavar=f"FILE{kind.usual_ending}", help=kind.about)


def slice_range(text: str) -> slice:
    start, stop = (int(bound) if bound else None for bound in text.split(":"))
    return slice(start, stop)


def segment(arguments: argparse.Namespace) -> int | None:
    started = time.perf_counter()
    import_without("numba.np.arraymath", "scipy.linalg")  # It would load a BLAS that no kernel calls.
    from runtime.cli._first_run import announcing_compilation
    from runtime.model.file import Model
    from runtime.pipeline.schedule import Timings
    from runtime.readers import read_scan
    from runtime.segmenter import Segmenter

    outputs = {name: path for name in KINDS if (path := getattr(arguments, name))}
    if not outputs:
        arguments.usage_error("name an output, such as -o mask.nii.gz")
    model = Model.load(arguments.model)
    for path in outputs.values():
        check_output(path, [Path(arguments.model)])
    if any(".nii" in Path(path).name.lower() for path in (arguments.input, *outputs.values())):
        import_without("nibabel", "pydicom")  # It would spend a quarter of a second on DICOM support that we don't use.
    timings = Timings()
    with announcing_compilation():
        with ThreadPoolExecutor(1) as reader:
            read = timings.stage("read")(read_scan)
            options = {name: getattr(arguments, name) for name in ("series", "spacing", "threads")}
            reading = reader.submit(read, arguments.input, **options)
            segmenter = Segmenter(model, **backend_options(arguments))
        with segmenter:
            check_outputs(scan := reading.result(), outputs)
            result = segmenter.segment(
                scan,
                slices=arguments.slices,
                probabilities="probabilities" in outputs,
                progress=_show_progress if sys.stderr.isatty() else None,
            )
    result.timings.update(timings, total=time.perf_counter() - started)
    for warning in result.warnings:
        say(f"warning: {warning}", to_stderr=True)
    for name, millilitres in result.volumes_ml.items():
        say(f"{name}: {millilitres:.1f} ml")
    for name, path in outputs.items():
        result.save_as(name, path)
        say(f"wrote {path}")
    say(f"{time.perf_counter() - started:.1f} s with {result.backend} on {result.device} in {result.precision}")
    return None


def _show_progress(share: float) -> None:
    print("\r\033[K" if share == 1 else f"\rsegmenting {share:.0%}", end="", file=sys.stderr, flush=True)
