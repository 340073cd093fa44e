"""The `slabseg` command."""

import argparse
import gc
import logging
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from numba.core import event

from runtime.backends import CANDIDATES, open_backend
from runtime.batch.command import add_batch_command
from runtime.command import MODEL_HELP, add_backend_options, positive_number, run_command
from runtime.errors import BackendError
from runtime.files import check_output
from runtime.model import Model
from runtime.optional import import_without
from runtime.pipeline import Timings
from runtime.readers import read_scan
from runtime.segmenter import Segmenter
from runtime.writers import check_outputs, save_output

SAMPLE = Path(__file__).with_name("sample") / "colin27.nii.gz"
EXTRA_OUTPUTS = {
    "report": ("R.json", "volumes, warnings and timings"),
    "preview": ("P.png", "three planes through the organ"),
    "mesh": ("M.stl", "a watertight surface in patient millimetres"),
    "dicom_seg": ("S.dcm", "a DICOM segmentation of the source series"),
    "rtstruct": ("R.dcm", "a DICOM RT structure set of the source series"),
    "probabilities": ("P.nii.gz", "each voxel's probability"),
    "masked": ("M.nii.gz", "the scan with all but the organ blanked"),
}


def console() -> None:
    """`main`, in a process of its own."""
    # Collecting after the libraries' imports, and again at exit, takes a tenth of a short job and frees nothing.
    gc.set_threshold(200_000)
    import_without("numba.np.arraymath", "scipy.linalg")  # It would load a BLAS that no kernel calls.
    engine_log = logging.getLogger("runtime.backends.engine")  # Says when a build, which can take minutes, starts.
    engine_log.setLevel(logging.INFO)
    engine_log.addHandler(logging.StreamHandler(sys.stdout))
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    with event.install_listener("numba:compile", _FirstRunNotice()):
        return run_command(_parser(), lambda arguments: arguments.action(arguments), argv)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slabseg", description="Segment organs in CT and MRI scans.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    commands.add_parser("demo", help="segment the packaged head into the current folder").set_defaults(action=_demo)

    segment = commands.add_parser("segment", help="segment one scan")
    segment.set_defaults(action=_segment, usage_error=segment.error)
    segment.add_argument("input", type=Path, help="a NIfTI, NRRD or MetaImage file; a DICOM folder, zip or file")
    segment.add_argument("--model", required=True, help=MODEL_HELP)
    segment.add_argument("-o", "--output", dest="mask", metavar="MASK", help="the mask: .nii.gz, .nii, .nrrd or .mha")
    add_backend_options(segment)
    segment.add_argument("--series", metavar="KEY", help="which volume, where the input holds several")
    segment.add_argument("--spacing", type=positive_number, nargs=3, metavar=("X", "Y", "Z"), help="mm, for PNG stacks")
    segment.add_argument("--slices", type=slice_range, metavar="A:B", help="only slices A to B-1, counted from 0")
    for name, (metavar, description) in EXTRA_OUTPUTS.items():
        segment.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=description)

    add_batch_command(commands)

    info = commands.add_parser("info", help="a model's card, or the backends that are usable here")
    info.set_defaults(action=_info)
    info.add_argument("model", nargs="?")
    return parser


def slice_range(text: str) -> slice:
    start, stop = (int(bound) if bound else None for bound in text.split(":"))
    return slice(start, stop)


def _demo(_: argparse.Namespace) -> None:
    print("Segmenting the Colin27 T1 head (Holmes et al. 1998)")
    outputs = ["-o", "demo-mask.nii.gz", "--preview", "demo-preview.png"]
    _segment(_parser().parse_args(["segment", str(SAMPLE), "--model", "brain", *outputs]))


def _segment(arguments: argparse.Namespace) -> None:
    started = time.perf_counter()
    outputs = {name: path for name in ("mask", *EXTRA_OUTPUTS) if (path := getattr(arguments, name))}
    if not outputs:
        arguments.usage_error("name an output, such as -o mask.nii.gz")
    model = Model.load(arguments.model)
    for path in outputs.values():
        check_output(path, [Path(arguments.model)])
    if any(".nii" in Path(path).name.lower() for path in (arguments.input, *outputs.values())):
        import_without("nibabel", "pydicom")  # It would spend a quarter of a second on DICOM support that we don't use.
    timings = Timings()
    with ThreadPoolExecutor(1) as reader:
        read = timings.stage("read")(read_scan)
        options = {name: getattr(arguments, name) for name in ("series", "spacing", "threads")}
        reading = reader.submit(read, arguments.input, **options)
        segmenter = Segmenter(model, backend=arguments.backend, device=arguments.device, threads=arguments.threads)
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
        print(f"warning: {warning}", file=sys.stderr)
    for name, millilitres in result.volumes_ml.items():
        print(f"{name}: {millilitres:.1f} ml")
    for name, path in outputs.items():
        save_output(result, name, path)
        print(f"wrote {path}")
    print(f"{time.perf_counter() - started:.1f} s with {result.backend} on {result.device} in {result.precision}")


def _info(arguments: argparse.Namespace) -> None:
    if arguments.model:
        model = Model.load(arguments.model)
        print(f"{model.card.strip()}\n\nLabels: {', '.join(model.spec.labels)}\nSHA-256: {model.sha256}")
        return
    print(f"Models: {', '.join(Model.shipped())}\nBackends, in the order that auto tries them:")
    model = Model.load("brain")
    for name, device in CANDIDATES:
        try:
            backend = open_backend(model, name, device)
            backend.close()
            verdict = f"usable, in {backend.precision}"
        except BackendError as error:
            verdict = f"not usable: {str(error).removeprefix(f'{name} on {device}: ')}"
        print(f"  {name:12} {device:5} {verdict}")


def _show_progress(share: float) -> None:
    print("\r\033[K" if share == 1 else f"\rsegmenting {share:.0%}", end="", file=sys.stderr, flush=True)


class _FirstRunNotice(event.Listener):
    """Numba reports a compilation only when its cache has no answer."""

    said = False

    def on_start(self, _: event.Event) -> None:
        if not self.said:
            print("Compiling kernels for this machine and this type of voxel. Later runs skip this.", flush=True)
        self.said = True

    def on_end(self, _: event.Event) -> None:
        """Nothing to add."""
