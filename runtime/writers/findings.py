"""What every writer is given: a segmentation, the user's options, and what the outputs must agree on."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from runtime.caveats import code_of
from runtime.segmentation import Organ, Segmentation
from runtime.support import software
from runtime.writers.labels import Description, describe
from runtime.writers.options import OutputOptions

IMPLAUSIBLE = "IMPLAUSIBLE"
# These caveats tell which files were read, and say nothing of the mask.
OF_OTHER_FILES = ("set_aside", "damaged_file_set_aside", "series_from_one_file")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Findings(Segmentation):
    options: OutputOptions = field(default_factory=OutputOptions)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy, or a result from another process, must be as read-only as the original.
        vars(self).update(state)
        self.__post_init__()

    @cached_property
    def labels(self) -> dict[int, Description]:
        """Each label's name, code, side and colour, by its value in the mask."""
        return describe({organ.value: organ.name for organ in self.organs}, self.options.label_table)

    @property
    def found(self) -> list[Organ]:
        return [organ for organ in self.organs if organ.voxels]

    @cached_property
    def mean_intensities(self) -> dict[str, float | None]:
        """By name, over the voxels that are numbers. None for a label that has none, and for a stream's result."""
        sums, counts, box = np.zeros(256), np.zeros(256), self.box
        if box and not self.scan.blank:
            for labels, values in zip(self.mask[box], self.scan.voxels[box], strict=True):
                _add_runs(labels.ravel(), values.ravel(), sums=sums, counts=counts)
        with np.errstate(invalid="ignore"):
            means = (sums / counts).tolist()
        return {organ.name: means[organ.value] if math.isfinite(means[organ.value]) else None for organ in self.organs}

    @cached_property
    def mask_sha256(self) -> str:
        box = self.box
        digest = hashlib.sha256(repr((self.mask.shape, [int(axis.start) for axis in box or ()])).encode())
        for plane in self.mask[box] if box else ():
            digest.update(repr(plane.shape).encode() + plane.tobytes())
        return digest.hexdigest()

    @property
    def caveats(self) -> list[tuple[str, str]]:
        """The code and sentence of each warning, with the reasons for being implausible first."""
        return [(code_of(text), str(text)) for text in dict.fromkeys([*self.reasons, *self.warnings])]

    @property
    def caveat_lines(self) -> list[str]:
        """What an output shows where it has room."""
        verdict = [f"{IMPLAUSIBLE}: this mask is probably wrong"] if self.reasons else []
        return verdict + [f"[{code}] {text}" for code, text in self.caveats]

    def caveat_lines_for(self, organ: Organ) -> list[str]:
        """Those of `caveat_lines` that bear on this label."""
        of_others = ("[absent]",) + ("[cut_off]",) * (not organ.cut_off)
        own = [] if organ.voxels else ["[absent] this label was not found"]
        return [line for line in self.caveat_lines if not line.startswith(of_others)] + own

    @property
    def notable_codes(self) -> list[str]:
        """Those that a title shows. That other labels are absent casts no doubt on those that were found."""
        harmless = OF_OTHER_FILES + ("absent",) * bool(self.found)
        return list(dict.fromkeys(code for code, _ in self.caveats if code not in harmless))

    @property
    def header_note(self) -> str:
        """What a volume file says of the caveats, within the 79 characters of NIfTI's description."""
        return self.marked(software.NAME, 79) if self.notable_codes else ""

    def shown_name(self, organ: Organ) -> str:
        """For formats of which a viewer shows nothing but the labels' names."""
        return f"{IMPLAUSIBLE} {organ.name}" if self.reasons else organ.name

    def marked(self, title: str, limit: int) -> str:
        """`title` with the caveats' codes, for a field of `limit` bytes. The title gives way first."""
        codes = self.notable_codes
        head, shortest = f"{IMPLAUSIBLE} " if self.reasons else "", min(len(title.encode()), limit // 4)
        tails = (
            f" [{', '.join(codes[:count] + ['...'] * (count < len(codes)))}]" for count in range(len(codes), 0, -1)
        )
        tail = next((tail for tail in tails if len(head + tail) + shortest <= limit), " [...]" if codes else "")
        return head + title.encode()[: limit - len(head + tail)].decode(errors="ignore").rstrip() + tail


def _add_runs(labels: np.ndarray, values: np.ndarray, *, sums: np.ndarray, counts: np.ndarray) -> None:
    """Summing each run of one label first is several times faster than counting voxel by voxel."""
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        labels, values = labels * finite, np.where(finite, values, 0)
    starts = np.append(0, np.flatnonzero(labels[1:] != labels[:-1]) + 1)
    sums += np.bincount(labels[starts], np.add.reduceat(values, starts, dtype=np.float64), len(sums))
    counts += np.bincount(labels[starts], np.diff(starts, append=len(labels)), len(counts))
