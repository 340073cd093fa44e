"""The slices in an instance, each with its place, its rescale, and the tags that tell phases apart."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass

from pydicom import Dataset

from runtime.errors import ScanError
from runtime.readers.dicom.instances import Instance
from runtime.readers.dicom.tags import first_item, integer, numbers, text
from runtime.readers.guards import MAX_FILES, refusing

# Each tag that tells volumes at one place apart, and the functional group that holds it in an enhanced instance.
PHASE_TAGS = {
    "ImageType": None,
    "FrameType": "FrameTypeSequence",
    "EchoNumbers": None,
    "EchoTime": None,
    "TemporalPositionIdentifier": None,
    "TemporalPositionIndex": "FrameContentSequence",
    "StackID": "FrameContentSequence",
    "ConvolutionKernel": None,
    "AcquisitionNumber": None,
    "FrameAcquisitionNumber": "FrameContentSequence",
    "EffectiveEchoTime": "MREchoSequence",
    "DiffusionBValue": "MRDiffusionSequence",
    "RescaleType": "PixelValueTransformationSequence",
}
_MEASURED_PHASES = ("EffectiveEchoTime", "DiffusionBValue")
_NO_SCAN_MODALITIES = ("DOC", "KO", "PR", "REG", "RTDOSE", "RTPLAN", "RTSTRUCT", "SEG", "SR")
_MOST_DIMENSIONS = 16
_DIRECTION_TOLERANCE = 0.02
# "US" is DICOM's "unspecified", which converters also write on ordinary CT.
_NO_UNITS = ("", "US", "UNSPECIFIED", "NORMALIZED")
_HOUNSFIELD = re.compile(r"H\.?U\.?|HOUNSFIELD.*")


class NotASliceError(ScanError):
    """A sound image that cannot be part of a volume. The message names its kind, and nothing of the patient."""


@dataclass(frozen=True, eq=False, repr=False)
class Frame:
    """`number` counts from 1, and is None in a single-frame instance. `groups` are its functional groups."""

    instance: Instance
    number: int | None
    groups: tuple[Dataset, ...]
    shape: tuple[int, int]
    position: tuple[float, ...]
    orientation: tuple[float, ...]
    pixel_spacing: tuple[float, ...]
    slope: float
    intercept: float

    @property
    def index(self) -> int:
        return (self.number or 1) - 1

    @property
    def units(self) -> str | None:
        """What the rescaled values measure, where the tags say so."""
        table = first_item(self.instance.tags, "ModalityLUTSequence")
        stated = (self.phase("RescaleType") if table is None else text(table, "ModalityLUTType")).upper()[:64]
        return None if stated in _NO_UNITS else "HU" if _HOUNSFIELD.fullmatch(stated) else stated

    def phase(self, keyword: str) -> str:
        group = PHASE_TAGS[keyword]
        if group == "FrameTypeSequence" and self.groups:
            group = f"{'CT' if text(self.instance.tags, 'Modality') == 'CT' else 'MR'}ImageFrameTypeSequence"
        value = text(_holder(self.instance.tags, self.groups, group) if group else self.instance.tags, keyword)
        # With equally many decimals, labels sort as their numbers do.
        return f"{float(value):.2f}" if value and keyword in _MEASURED_PHASES and "\\" not in value else value

    @property
    def dimensions(self) -> list[str]:
        """An enhanced frame's index along each dimension of its instance: place, echo, time and so on."""
        content = _holder(self.instance.tags, self.groups, "FrameContentSequence")
        return text(content, "DimensionIndexValues").split("\\")[:_MOST_DIMENSIONS]


def frames_of(instance: Instance) -> list[Frame]:
    tags = instance.tags
    with refusing(instance.name):
        image_type = text(tags, "ImageType").upper()
        if "MOSAIC" in image_type:
            raise NotASliceError("a Siemens mosaic (convert it with dcm2niix)")
        if "LOCALIZER" in image_type:
            raise NotASliceError("a scout")
        if text(tags, "Modality") in _NO_SCAN_MODALITIES:
            raise NotASliceError("a report, a segmentation or a treatment plan")
        if instance.pixel_tag is None:
            raise ScanError(f"{instance.name} is cut short, or was saved without its pixel data")
        if integer(tags, "SamplesPerPixel", 1) != 1 or text(tags, "PhotometricInterpretation") == "PALETTE COLOR":
            raise NotASliceError("a colour picture")
        count = integer(tags, "NumberOfFrames") or 1
        if not 0 < count <= MAX_FILES:
            raise ScanError(f"{instance.name} claims {count:,} frames; the limit is {MAX_FILES:,}")
        shared = first_item(tags, "SharedFunctionalGroupsSequence")
        common = () if shared is None else (shared,)
        if first_item(tags, "PerFrameFunctionalGroupsSequence") is None:
            if count > 1:
                raise NotASliceError("a multi-frame image without a position for each frame")
            return [_frame(instance, None, common)]
        per_frame = tags.PerFrameFunctionalGroupsSequence
        if len(per_frame) != count:
            raise ScanError(f"{instance.name} has {count} frames, but describes {len(per_frame)}")
        return [_frame(instance, number, (own, *common)) for number, own in enumerate(per_frame, 1)]


def stated_mm(tags: Dataset, number: int | None, keyword: str) -> float | None:
    """A frame's SliceThickness or SpacingBetweenSlices. No position depends on them, so an invalid one is absent."""
    own = tags.PerFrameFunctionalGroupsSequence[number - 1] if number else None
    groups = tuple(filter(None, (own, first_item(tags, "SharedFunctionalGroupsSequence"))))
    for holder in (_holder(tags, groups, "PixelMeasuresSequence"), tags):
        with suppress(ValueError):
            (millimetres,) = numbers(holder, keyword)
            if 0 < abs(millimetres) < math.inf:
                return abs(millimetres)
    return None


def _holder(tags: Dataset, groups: tuple[Dataset, ...], sequence: str) -> Dataset:
    """Where a frame's value lies: in its own groups, else the shared ones, else the instance."""
    for group in groups:
        if (item := first_item(group, sequence)) is not None:
            return item
    return tags


def _frame(instance: Instance, number: int | None, groups: tuple[Dataset, ...]) -> Frame:
    def values(sequence: str, keyword: str, count: int) -> tuple[float, ...]:
        found = numbers(_holder(instance.tags, groups, sequence), keyword)
        if found and (len(found) != count or not all(map(math.isfinite, found))):
            raise ScanError(f"{instance.name} has an invalid {keyword}: {found[:8]}")
        return found

    position = values("PlanePositionSequence", "ImagePositionPatient", 3)
    orientation = values("PlaneOrientationSequence", "ImageOrientationPatient", 6)
    pixel_spacing = values("PixelMeasuresSequence", "PixelSpacing", 2)
    if not (position and orientation and pixel_spacing):
        raise NotASliceError("an image without a position, an orientation or a pixel spacing")
    across, down = orientation[:3], orientation[3:]
    skew = sum(a * b for a, b in zip(across, down, strict=True))
    if max(abs(math.hypot(*across) - 1), abs(math.hypot(*down) - 1), abs(skew)) > _DIRECTION_TOLERANCE:
        raise ScanError(f"{instance.name} has an invalid ImageOrientationPatient: {orientation}")
    shape = integer(instance.tags, "Rows"), integer(instance.tags, "Columns")
    if min(pixel_spacing) <= 0 or min(shape) <= 0:
        raise ScanError(f"{instance.name} has an invalid size: {shape} pixels at a PixelSpacing of {pixel_spacing}")
    (slope,) = values("PixelValueTransformationSequence", "RescaleSlope", 1) or (1.0,)
    (intercept,) = values("PixelValueTransformationSequence", "RescaleIntercept", 1) or (0.0,)
    if slope == 0:
        raise ScanError(f"{instance.name} has a RescaleSlope of 0, which leaves no values")
    return Frame(instance, number, groups, shape, position, orientation, pixel_spacing, slope, intercept)
