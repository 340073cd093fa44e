"""Choosing series by what their headers say. The reasons quote no tag that could name a patient."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from runtime.caveats import Caveat
from runtime.readers.description import VolumeInfo

# Positions are stored rounded, so that 5 mm slices may lie 5.001 mm apart.
THICKNESS_TOLERANCE = 0.01
# A series that covers this share of the most that any covers is taken to show the same anatomy.
SAME_COVERAGE = 0.8
SCOUT = Caveat("scout", "a scout")
NOT_BEST = Caveat("not_best", "another series of its study is better")


@dataclass(frozen=True, kw_only=True)
class SeriesRules:
    """An empty rule passes everything.

    A description must hold one of `descriptions`, and none of `not_descriptions`, in any letter case. In them, `*`
    stands for any text and `?` for any character. `best_of_study` keeps one series for each study and modality.
    """

    modalities: Sequence[str] = ()
    descriptions: Sequence[str] = ()
    not_descriptions: Sequence[str] = ()
    min_thickness: float | None = None
    max_thickness: float | None = None
    best_of_study: bool = False

    def objections(self, volumes: Sequence[VolumeInfo]) -> list[Caveat | None]:
        """For each volume, why it is not chosen, or None if it is."""
        objections = [self._objection(volume) for volume in volumes]
        if self.best_of_study:
            studies: defaultdict[Hashable, dict[int, VolumeInfo]] = defaultdict(dict)
            for number, volume in enumerate(volumes):
                if not objections[number] and (study := volume.identifiers.study_uid):
                    studies[volume.identifiers.patient_id, study, volume.modality][number] = volume
            for rivals in studies.values():
                for number in rivals.keys() - {_best(rivals)}:
                    objections[number] = NOT_BEST
        return objections

    def _objection(self, volume: VolumeInfo) -> Caveat | None:
        if volume.is_scout:
            return SCOUT
        modalities = [modality.upper() for modality in self.modalities]
        if modalities and volume.modality not in (None, "OT", *modalities):
            stated = volume.modality if re.fullmatch(r"[A-Z]{2,8}", volume.modality or "") else "unknown"
            return Caveat("other_modality", f"its modality is {stated}, not {' or '.join(modalities)}")
        if self.descriptions and not _holds_any(volume.description, self.descriptions):
            return Caveat("other_description", "its description is not one of those asked for")
        if _holds_any(volume.description, self.not_descriptions):
            return Caveat("other_description", "its description is one of those left out")
        thickness = thickness_of(volume)
        if self.max_thickness and thickness > self.max_thickness * (1 + THICKNESS_TOLERANCE):
            return Caveat("too_thick", f"its slices are {thickness:.3g} mm, over {self.max_thickness:g}")
        if self.min_thickness and thickness < self.min_thickness * (1 - THICKNESS_TOLERANCE):
            return Caveat("too_thin", f"its slices are {thickness:.3g} mm, under {self.min_thickness:g}")
        return None


def thickness_of(volume: VolumeInfo) -> float:
    """The slices' thickness or their distance, whichever is more. A volume file may store them along any axis."""
    distance = volume.spacing[2] if volume.format == "DICOM" else max(volume.spacing)
    return max(distance, volume.slice_thickness or 0)


def _holds_any(description: str, patterns: Sequence[str]) -> bool:
    # Brackets are common in descriptions, so they stand for themselves.
    return any(fnmatchcase(description.casefold(), f"*{text.casefold().replace('[', '[[]')}*") for text in patterns)


def _best(rivals: dict[int, VolumeInfo]) -> int:
    """The thinnest of the sound, original series that cover the most. Thin but short ones may miss the organ."""
    least_flaws = min(map(_flaws, rivals.values()))
    sound = {number: volume for number, volume in rivals.items() if _flaws(volume) == least_flaws}
    enough = SAME_COVERAGE * max(map(_coverage, sound.values()))
    return min(sound, key=lambda number: (_coverage(sound[number]) < enough, *_rank(sound[number])))


def _flaws(volume: VolumeInfo) -> tuple[bool, ...]:
    is_map = volume.modality == "CT" and volume.units not in (None, "HU")
    return bool(volume.problem), is_map, volume.is_derived


def _coverage(volume: VolumeInfo) -> float:
    return math.prod(volume.size) * math.prod(volume.spacing)


def _rank(volume: VolumeInfo) -> tuple[float, bool, float, str]:
    """The last two settle ties the same way in whatever order the volumes come."""
    number = math.inf if volume.series_number is None else volume.series_number
    return round(thickness_of(volume), 2), volume.orientation != "axial", number, volume.key or ""
