"""One scan, from its files to its outputs. The same worker serves this machine and a cluster's."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from runtime.batch.find.found import Found
from runtime.batch.find.read import OpenZips, read_found
from runtime.errors import SegmentationError
from runtime.model.file import Model
from runtime.segmenter import Segmenter
from runtime.writers import check_outputs

# While one scan has the network, the other is being read or written. This is also what bounds memory.
SCANS_AT_ONCE = 2


@dataclass(frozen=True)
class Settings:
    model: Model
    backend: str = "auto"
    device: str = "auto"
    threads: int | None = None
    precision: str = "auto"


@dataclass(frozen=True, repr=False)
class Job:
    """`fingerprint` stands for the model and the input's state. `drafts` say where to write each kind of output."""

    stem: str
    found: Found
    fingerprint: str
    drafts: dict[str, Path]


@dataclass(frozen=True, repr=False)
class Outcome:
    status: Literal["done", "failed", "skipped", "pending"]
    volumes_ml: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    error: str = ""


class Worker:
    """A long-lived Segmenter. After `start`, several threads may call `process`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.cancel, self._zips = threading.Event(), OpenZips()

    def start(self) -> None:
        s = self._settings
        self.segmenter = Segmenter(
            s.model, backend=s.backend, device=s.device, threads=s.threads, precision=s.precision
        )

    def process(self, job: Job) -> Outcome:
        """Never raises: one scan must not end the batch, and a cluster would log the error with its paths."""
        try:
            scan = read_found(job.found, self._settings.threads, self._zips)
            drafts = {kind.replace("-", "_"): path for kind, path in job.drafts.items()}
            check_outputs(scan, drafts)
            result = self.segmenter.segment(scan, cancel=self.cancel)
            for kind, path in drafts.items():
                result.save_as(kind, path)
        except SegmentationError as error:
            return Outcome("failed", error=str(error))
        except Exception as error:
            return Outcome("failed", error=f"{type(error).__name__}: {error}")
        return Outcome("done", result.volumes_ml, result.warnings)
