"""The volumes among a set of instances, and the choice of one of them."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pydicom import Dataset

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.readers.dicom.damage import Fault
from runtime.readers.dicom.frames import Frame, NotASliceError, frames_of
from runtime.readers.dicom.identity import series_identity
from runtime.readers.dicom.instances import Instance, sop_class
from runtime.readers.dicom.stacks import Stack, stacks_of
from runtime.readers.dicom.tags import prose, text
from runtime.readers.entries import Entry
from runtime.readers.grouping import grouped

_SCOUT_NAME = re.compile(r"locali[sz]er|scout|topogram|survey|surview", re.IGNORECASE)
_MOST_SCOUT_SLICES = 20


@dataclass(frozen=True, eq=False)
class Volume:
    key: str
    stack: Stack

    @property
    def tags(self) -> Dataset:
        return self.stack.frames[0].instance.tags

    @property
    def entries(self) -> list[Entry]:
        """The files that hold its frames."""
        sources = dict.fromkeys(frame.instance.source for frame in self.stack.frames)
        return [source for source in sources if isinstance(source, Entry)]

    @property
    def is_scout(self) -> bool:
        """MR scouts are small stacks that often carry no LOCALIZER mark."""
        is_small = len(self.stack.frames) <= _MOST_SCOUT_SLICES
        return is_small and bool(_SCOUT_NAME.search(text(self.tags, "SeriesDescription")))

    def describe(self, patient: str) -> str:
        rows, columns = self.stack.frames[0].shape
        number, description = text(self.tags, "SeriesNumber"), prose(self.tags, "SeriesDescription")
        parts = (
            patient,
            number and f"series {number}",
            text(self.tags, "Modality"),
            description and repr(description[:64]),
            f"{len(self.stack.frames)} slices of {columns}x{rows}",
            *self.stack.phase,
            self.stack.problem and "unreadable",
        )
        return "".join(filter(str.isprintable, f"{self.key} ({', '.join(filter(None, parts))})"))


@dataclass
class Catalogue:
    """Add the instances, and only then ask for volumes. Keep it to read many volumes of one series in linear time."""

    name: object
    instances: list[Instance] = field(default_factory=list)
    _frames: list[Frame] = field(default_factory=list)
    _faults: list[Fault] = field(default_factory=list)
    _set_aside: Counter[str] = field(default_factory=Counter)

    @property
    def fault(self) -> str | None:
        """What is wrong with the first damaged file."""
        return self._faults[0].message if self._faults else None

    def add(self, parse: Callable[[], Instance | None], entry: Entry | None = None) -> None:
        instance = None
        try:
            if (instance := parse()) is None:
                return
            self.instances.append(instance)
            self._frames += frames_of(instance)
        except NotASliceError as kind:
            self._set_aside[str(kind)] += 1
        except ScanError as error:
            self._faults.append(Fault(str(error), instance, entry))

    def candidates(self, named: Instance | None) -> list[Volume]:
        """All volumes, or those of the series of a file that the user named. Raises where there is none."""
        volumes = self.volumes() if named is None else _around(named, self.volumes())
        if not volumes:
            raise ScanError(self.fault or self.why_no_volume())
        return volumes

    def choose(self, series: str | None, named: Instance | None, others: Sequence[Entry]) -> tuple[Stack, list[Caveat]]:
        """The stack meant, and warnings. `others` are the files beside it that are not DICOM."""
        volumes = self.candidates(named)
        if series is None:
            meant = [volume for volume in volumes if not volume.is_scout] or volumes
            if named is not None:
                meant = [volume for volume in volumes if named.source in volume.entries] or meant
        else:
            meant = _matching(series, volumes)
        if not meant:
            raise ScanError(f"no volume in {self.name} matches the series {series!r}; choose from: {_list(volumes)}")
        if len(meant) > 1:
            raise ScanError(f"{self.name} holds {len(meant)} volumes; choose one as the series: {_list(meant)}")
        self._check_complete(meant[0], others)
        return meant[0].stack, self.warnings_of(meant[0])

    def take(self, key: str, others: Sequence[Entry]) -> tuple[Stack, list[Caveat]]:
        """As `choose`, for a key that was listed earlier. Its refusals quote no series' description."""
        volume = next((volume for volume in self.volumes() if volume.key == key), None)
        if volume is None:
            raise ScanError(self.fault or f"{self.name} no longer holds the volume {key}")
        self._check_complete(volume, others)
        return volume.stack, self.warnings_of(volume)

    def volumes(self) -> list[Volume]:
        return self._volumes

    @cached_property
    def _volumes(self) -> list[Volume]:
        if self._faults:
            image_classes = {sop_class(frame.instance.tags) for frame in self._frames}
            self._faults = [fault for fault in self._faults if not fault.is_other_object(image_classes)]
        volumes = []
        identities = {instance: series_identity(instance.tags) for instance in self.instances}
        for identity, frames in grouped(self._frames, lambda frame: identities[frame.instance]).items():
            try:
                stacks = list(stacks_of(frames))
            except ScanError as error:
                stacks = [Stack(frames, problem=str(error))]
            duplicates = len(frames) - sum(len(stack.frames) + stack.shared for stack in stacks)
            deep = [stack for stack in stacks if len(stack.frames) > 1]
            are_skew = not deep and len({frame.orientation for frame in frames}) > 1
            lone = "a picture that is not parallel to the others" if are_skew else "a single 2D slice"
            self._set_aside += Counter({"a duplicate": duplicates, lone: len(stacks) - len(deep)})
            key = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:6]
            volumes += [Volume(f"{key}-{n}" if len(deep) > 1 else key, stack) for n, stack in enumerate(deep, 1)]
        return sorted(volumes, key=lambda volume: (text(volume.tags, "SeriesNumber").zfill(12), volume.key[:6]))

    def problem_of(self, volume: Volume, others: Sequence[Entry]) -> str | None:
        """Why the volume cannot be trusted to be whole."""
        folders = {entry.path.parent for entry in volume.entries} if self._faults else set()
        for fault in self._faults:
            if fault.may_belong_to(text(volume.tags, "SeriesInstanceUID"), folders):
                return fault.message
        if volume.stack.problem:
            return f"the series {volume.key} of {self.name} cannot be read: {volume.stack.problem}"
        # An interrupted copy leaves a file that is empty or all zeros, which only its name shows to be a slice.
        patterns = {entry.name_pattern for entry in volume.entries} if others else set()
        for entry in others:
            if entry.name_pattern in patterns:
                return f"{entry} is named like a slice, but is a broken link, empty, cut short or not DICOM"
        return None

    def _check_complete(self, volume: Volume, others: Sequence[Entry]) -> None:
        if problem := self.problem_of(volume, others):
            raise ScanError(problem)

    def why_no_volume(self) -> str:
        found = "; ".join(f"{kind} ({count}x)" for kind, count in self._set_aside.items())
        return f"{self.name} holds no volume, only {found or 'DICOM objects that are not images'}"

    def warnings_of(self, volume: Volume) -> list[Caveat]:
        warnings = [Caveat("set_aside", f"set aside: {kind} ({count}x)") for kind, count in self._set_aside.items()]
        if self._faults:
            message = f"set aside: a damaged file from outside this volume ({len(self._faults)}x)"
            warnings.append(Caveat("damaged_file_set_aside", message))
        return [*warnings, *volume.stack.warnings]


def _around(named: Instance, volumes: list[Volume]) -> list[Volume]:
    return [volume for volume in volumes if series_identity(volume.tags) == series_identity(named.tags)]


def _matching(series: str, volumes: list[Volume]) -> list[Volume]:
    def names(volume: Volume) -> tuple[str, ...]:
        return volume.key.partition("-")[0], text(volume.tags, "SeriesInstanceUID"), text(volume.tags, "SeriesNumber")

    exact = [volume for volume in volumes if volume.key == series]
    return exact or [volume for volume in volumes if series and series in names(volume)]


def _list(volumes: list[Volume]) -> str:
    """Patients are told apart by a count, never by name or ID."""
    patients = grouped(volumes, lambda volume: text(volume.tags, "PatientID")).values()
    return "; ".join(
        volume.describe(f"patient {number}" if len(patients) > 1 else "")
        for number, own in enumerate(patients, 1)
        for volume in own
    )
