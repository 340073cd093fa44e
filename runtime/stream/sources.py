"""What a stream remembers of its slices, once their pixels are gone."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from runtime.scan import Scan
from runtime.scan.headers import DicomFrame, DicomHeader
from runtime.stream.placing import Series
from runtime.support.memory import zeros

_PIXEL_GROUP = 0x7FE00000


class Sources:
    def __init__(self) -> None:
        self._frames: dict[int, DicomFrame] = {}
        self._files: list[Path] = []
        self._warnings: dict[str, None] = {}

    def add(self, index: int, piece: Scan) -> None:
        if isinstance(piece.header, DicomHeader):
            frame = piece.header.frames[0]
            self._frames[index] = replace(frame, instance=frame.instance[:_PIXEL_GROUP])
        self._files.extend(piece.files)
        self._warnings |= dict.fromkeys(piece.warnings)

    def blank_scan(self, series: Series) -> Scan:
        frames = tuple(self._frames[index] for index in series.indices) if self._frames else ()
        return Scan(
            zeros((len(series.indices), *series.plane_shape), np.uint8),
            series.affine,
            modality=series.modality,
            units=series.units,
            header=DicomHeader(frames, resampled=False) if frames else None,
            files=tuple(self._files),
            warnings=(*self._warnings, *series.warnings),
            blank=True,
        )
