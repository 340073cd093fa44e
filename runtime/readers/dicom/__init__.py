"""DICOM: files are parsed to instances, instances to frames, frames to stacks, and the chosen stack to a Scan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pydicom import Dataset

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.readers.description import VolumeInfo
from runtime.readers.dicom.assemble import assemble
from runtime.readers.dicom.catalogue import Catalogue
from runtime.readers.dicom.describe import describe
from runtime.readers.dicom.frames import Frame, NotASliceError, frames_of
from runtime.readers.dicom.instances import Instance, from_dataset, from_file
from runtime.readers.dicom.tags import text
from runtime.readers.entries import Entry, files_of
from runtime.readers.formats import by_format
from runtime.readers.options import Options
from runtime.scan import Scan
from runtime.support.endings import Format

_WHOLE_VOLUME = Caveat("series_from_one_file", "one file of a series was named, so its whole volume was read")


@dataclass(frozen=True, eq=False, repr=False)
class DicomHolding:
    """`named` is a file that the user named. `others` are the files beside the catalogue's that are not DICOM."""

    catalogue: Catalogue
    files: Sequence[Path]
    others: Sequence[Entry] = ()
    named: Instance | None = None
    warnings: tuple[Caveat, ...] = ()

    def describe(self) -> list[VolumeInfo]:
        volumes = self.catalogue.candidates(self.named)
        return [describe(volume, self.catalogue.problem_of(volume, self.others)) for volume in volumes]

    def read(self, options: Options) -> Scan:
        stack, warnings = self.catalogue.choose(options.series, self.named, self.others)
        return assemble(stack.frames, self.files, (*self.warnings, *warnings), options.decoding_threads)


def open_files(entries: list[Entry], others: list[Entry], name: object, named: Instance | None = None) -> DicomHolding:
    catalogue = Catalogue(name)
    for entry in entries:
        catalogue.add((lambda: named) if named and named.source == entry else partial(from_file, entry), entry)
    return DicomHolding(catalogue, files_of(*entries), others, named)


def open_file(entry: Entry) -> DicomHolding:
    """A multi-frame file stands for itself, and a slice for the volume of its folder that it is part of."""
    instance = from_file(entry)
    if len(_own_frames(instance, entry)) > 1 and instance and not text(instance.tags, "ConcatenationUID"):
        return open_files([entry], [], entry, instance)
    found = by_format(entry.neighbours())
    entries = list(dict.fromkeys([*found[Format.DICOM], entry]))
    holding = open_files(entries, found[None], f"the series of {entry}", instance)
    return replace(holding, warnings=(_WHOLE_VOLUME,))


def open_datasets(datasets: list[Dataset]) -> DicomHolding:
    catalogue = Catalogue("the list of datasets" if datasets[1:] else "the dataset")
    for index, dataset in enumerate(datasets):
        catalogue.add(partial(from_dataset, dataset, f"dataset {index}"))
    return DicomHolding(catalogue, _files_behind(datasets))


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
