"""What stored values mean: the rescale or lookup table, padding, and inverted grey levels."""

from collections.abc import Iterable, Iterator

import numpy as np
from pydicom import Dataset

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.readers.dicom.frames import Frame
from runtime.readers.dicom.tags import first_item, integer, numbers, text
from runtime.readers.guards import refusing
from runtime.readers.values import AIR_HU, is_hounsfield, rescaled_volume

_PADDING_TAGS = ("PixelPadding", "FloatPixelPadding", "DoubleFloatPixelPadding")
_WORD = 2**16
_INVERTED = Caveat("values_inverted", "the MR is stored with white as its lowest value, and was turned back")


def physical_volume(frames: list[Frame], stored: Iterable[tuple[int, np.ndarray]]) -> tuple[np.ndarray, list[Caveat]]:
    """The voxels, from each frame's z and stored values, which this overwrites."""
    background = _background(frames[0])
    padded: dict[int, np.ndarray] = {}

    def planes() -> Iterator[tuple[int, np.ndarray, float, float]]:
        for z, values in stored:
            frame, tags = frames[z], frames[z].instance.tags
            with refusing(frame.instance.name):
                table = first_item(tags, "ModalityLUTSequence")
                padding = _padding_range(tags)
                if padding and (table or not _reads_as(background, padding, frame)):
                    padded[z] = np.packbits(_take_out(padding, values))
                if table:
                    values = _looked_up(values, table, tags)
            # The standard allows a table or a rescale. Where a file has both, they say the same thing twice.
            yield (z, values, 1, 0) if table else (z, values, frame.slope, frame.intercept)

    voxels = rescaled_volume((len(frames), *frames[0].shape), planes())
    if is_inverted := _is_inverted(frames):
        voxels = _turned_back(voxels)
    if np.isnan(background) and any(bits.any() for bits in padded.values()):
        voxels = voxels.astype(np.float32, copy=False)
    for z, bits in padded.items():
        if bits.any():
            voxels[z].reshape(-1)[np.unpackbits(bits, count=voxels[z].size).view(bool)] = background
    return voxels, [_INVERTED] if is_inverted else []


def _background(frame: Frame) -> float:
    """What an empty place reads, where the tags leave no doubt."""
    modality = text(frame.instance.tags, "Modality")
    return AIR_HU if is_hounsfield(modality, frame.units) else 0 if modality in ("MR", "NM", "PT") else np.nan


def _padding_range(tags: Dataset) -> tuple[float, float] | None:
    for prefix in _PADDING_TAGS:
        if value := numbers(tags, f"{prefix}Value"):
            ends = (*value[:1], *numbers(tags, f"{prefix}RangeLimit")[:1])
            if prefix == "PixelPadding":
                ends = tuple(_as_pixel(int(end), tags) for end in ends)
            return min(ends), max(ends)
    return None


def _as_pixel(word: int, tags: Dataset) -> int:
    """Tags that hold a pixel's value are signed if the pixels are, whatever their own type says."""
    word %= _WORD
    return word - _WORD if integer(tags, "PixelRepresentation") and word >= _WORD // 2 else word


def _reads_as(background: float, padding: tuple[float, float], frame: Frame) -> bool:
    """Most CT is padded with values below air, which need no work."""
    return background == AIR_HU and all(end * frame.slope + frame.intercept <= AIR_HU for end in padding)


def _take_out(padding: tuple[float, float], values: np.ndarray) -> np.ndarray:
    """Where the padding was. It is overwritten, so that its value decides neither the voxels' type nor their range."""
    low, high = padding
    is_padding = (values >= low) & (values <= high)
    picture = values[~is_padding]
    if picture.size and picture.min() < low and high < picture.max():
        # Tissue has such values too, as water does where a CT is padded with 0. Padding reaches the picture's edge.
        from_left = np.logical_and.accumulate(is_padding, axis=1)
        from_right = np.logical_and.accumulate(is_padding[:, ::-1], axis=1)[:, ::-1]
        is_padding = from_left | from_right
    values[is_padding] = picture.min() if picture.size else 0
    return is_padding


def _looked_up(values: np.ndarray, table: Dataset, tags: Dataset) -> np.ndarray:
    """pydicom's own function fails on tables of 9 to 15 bits."""
    count, first, _ = (int(number) for number in numbers(table, "LUTDescriptor"))
    count, data = count % _WORD or _WORD, table.LUTData
    if isinstance(data, bytes):
        word = ">u2" if table.original_encoding[1] is False else "<u2"
        data = np.frombuffer(data, word if len(data) >= 2 * count else np.uint8)
    entries = np.atleast_1d(data)[:count].astype(np.uint16)
    if len(entries) < count:
        raise ValueError(f"its lookup table has {len(entries)} of its {count} entries")
    return entries.take(values.astype(np.int64) - _as_pixel(first, tags), mode="clip")


def _is_inverted(frames: list[Frame]) -> bool:
    """Where values have units, as a CT's do, MONOCHROME1 only says how to show them."""
    if text(frames[0].instance.tags, "Modality") != "MR" or frames[0].units:
        return False
    kinds = {text(frame.instance.tags, "PhotometricInterpretation") == "MONOCHROME1" for frame in frames}
    if len(kinds) > 1:
        raise ScanError("only some slices of the series are inverted (MONOCHROME1), so their values cannot be compared")
    return kinds.pop()


def _turned_back(voxels: np.ndarray) -> np.ndarray:
    """The highest value becomes 0. BitsStored often overstates the range that was inverted, so it is not used."""
    top = np.max(voxels, where=np.isfinite(voxels), initial=-np.inf) if voxels.dtype.kind == "f" else voxels.max()
    if voxels.dtype.kind != "f" and int(top) - int(voxels.min()) > np.iinfo(voxels.dtype).max:
        voxels = voxels.astype(np.float32)
    return np.subtract(top, voxels, out=voxels)
