"""DICOM: files are parsed to instances, instances to frames, frames to stacks, and the chosen stack to a Scan."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from pydicom import Dataset

from runtime.errors import ScanError
from runtime.readers.dicom.assemble import assemble
from runtime.readers.dicom.catalogue import Catalogue
from runtime.readers.dicom.frames import Frame, NotASliceError, frames_of
from runtime.readers.dicom.instances import Instance, from_dataset, from_file
from runtime.readers.dicom.tags import text
from runtime.readers.entries import Entry, folder_entries
from runtime.readers.formats import by_format
from runtime.readers.options import Options
from runtime.scan import Scan
from runtime.support.endings import Format


def read_files(
    entries: list[Entry], others: list[Entry], name: object, options: Options, named: Instance | None = None
) -> Scan:
    """`others` are the files found beside `entries` that are not DICOM."""
    catalogue = Catalogue(name)
    for entry in entries:
        catalogue.add((lambda: named) if named and named.source == entry else partial(from_file, entry), entry)
    stack, warnings = catalogue.choose(options.series, named, others)
    return assemble(stack.frames, [entry.on_disk for entry in entries], warnings, options.decoding_threads)


def read_file(entry: Entry, options: Options) -> Scan:
    """A multi-frame file stands for itself, and a slice for the volume of its folder that it is part of."""
    instance = from_file(entry)
    if len(_own_frames(instance, entry)) > 1 and instance and not text(instance.tags, "ConcatenationUID"):
        return read_files([entry], [], entry, options, instance)
    found = by_format(folder_entries(entry.path.parent, nested=False))
    entries = list(dict.fromkeys([*found[Format.DICOM], entry]))
    scan = read_files(entries, found[None], f"the series of {entry}", options, instance)
    return replace(scan, warnings=("one file of a series was named, so its whole volume was read", *scan.warnings))


def read_datasets(datasets: list[Dataset], options: Options) -> Scan:
    catalogue = Catalogue("the list of datasets" if datasets[1:] else "the dataset")
    for index, dataset in enumerate(datasets):
        catalogue.add(partial(from_dataset, dataset, f"dataset {index}"))
    stack, warnings = catalogue.choose(options.series, None, [])
    return assemble(stack.frames, _files_behind(datasets), warnings, options.decoding_threads)


def read_slice(dataset: Dataset) -> Scan:
    frames = _own_frames(from_dataset(dataset, "the dataset"), "the dataset")
    if len(frames) > 1:
        raise ScanError(f"the dataset holds {len(frames)} frames, not one slice: pass it to read_scan")
    return assemble(frames, _files_behind([dataset]))


def _own_frames(instance: Instance | None, name: object) -> list[Frame]:
    if instance is None:
        raise ScanError(f"{name} is a DICOM object that is not an image, such as a report or a segmentation")
    try:
        return frames_of(instance)
    except NotASliceError as kind:
        raise ScanError(f"{name} is {kind}, not part of a volume") from None


def _files_behind(datasets: list[Dataset]) -> list[Path]:
    names = (getattr(dataset, "filename", None) for dataset in datasets)
    return [Path(name).absolute() for name in names if isinstance(name, str | Path) and name]
