"""Files that may have been slices, and the volumes that they stop."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydicom import Dataset

from runtime.readers.dicom.instances import Instance, is_image_class, sop_class
from runtime.readers.dicom.tags import is_cut_short, text
from runtime.readers.entries import Entry


@dataclass(frozen=True, repr=False)
class Fault:
    """`instance` is what could be parsed of the file."""

    message: str
    instance: Instance | None
    entry: Entry | None

    @cached_property
    def _tags(self) -> Dataset:
        return self.instance.tags if self.instance else Dataset()

    def is_other_object(self, image_classes: set[str]) -> bool:
        """Vendors keep settings in objects of their own, without pixels. A cut-off slice has its neighbours' class."""
        own = sop_class(self._tags)
        if self.instance is None or self.instance.pixel_tag is not None or not own or is_image_class(own):
            return False
        return not any(other.startswith(own) for other in image_classes)  # The class may be cut short itself.

    def may_belong_to(self, series_uid: str, folders: set[Path]) -> bool:
        if own := text(self._tags, "SeriesInstanceUID"):
            return series_uid.startswith(own) if is_cut_short(self._tags, "SeriesInstanceUID") else series_uid == own
        return self.entry is None or self.entry.path.parent in folders
