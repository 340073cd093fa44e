"""One scan, from its files to its outputs. The same worker serves this machine and a cluster's."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from runtime.batch.find.found import Found
from runtime.batch.find.read import Readers, read_found
from runtime.batch.measures import Measures
from runtime.batch.stored import StoredMask
from runtime.caveats import Caveat
from runtime.errors import ModalityError, ModelError, SegmentationError
from runtime.model.file import Model
from runtime.pipeline.merge import choose_labels, place_labels
from runtime.result import Result
from runtime.scan import Scan
from runtime.segmenter import Segmenter
from runtime.writers.kinds import KINDS
from runtime.writers.options import OutputOptions

# While one scan has the network, the other is being read or written. This is also what bounds memory.
SCANS_AT_ONCE = 2
FOR_REVIEW = tuple(name for name, kind in KINDS.items() if kind.for_review)


@dataclass(frozen=True)
class Settings:
    models: Sequence[Model]
    backend: str = "auto"
    device: str = "auto"
    threads: int | None = None
    precision: str = "auto"
    labels: Sequence[str] | None = None
    accept_implausible: bool = False
    options: OutputOptions = field(default_factory=OutputOptions)

    def chosen_labels(self) -> dict[str, Model]:
        """Each with its model. Raises for labels and models that no scan could be segmented with."""
        for spec in (specs := [model.spec for model in self.models]):
            if len(spec.channel_names) > 1:
                raise ModelError(f"the {spec.name} model takes several scans at once, which a batch cannot pair")
        choose_labels(places := place_labels(specs), self.labels)
        owners = {name: self.models[n] for n, place in enumerate(places) for name in place.names.values()}
        return {name: model for name, model in owners.items() if name in (self.labels or owners)}

    def refuses(self, reasons: Sequence[Caveat]) -> bool:
        return bool(reasons) and not self.accept_implausible


@dataclass(frozen=True, repr=False, kw_only=True)
class Job:
    """Write these `kinds` of output, named `stem`, into the folder `drafts`.

    `fingerprint` stands for the input's state. Given a `stored` mask, the outputs are made from that.
    """

    stem: str
    found: Found
    fingerprint: str
    drafts: Path
    kinds: Sequence[str]
    stored: StoredMask | None = None

    def draft(self, kind: str) -> Path:
        return self.drafts / f"{self.stem}{KINDS[kind].usual_ending}"


@dataclass(frozen=True, repr=False)
class Outcome:
    """`kinds` are the drafts that are whole. A scan that is done has an `error` if another could not be written."""

    status: Literal["done", "failed", "skipped"]
    measures: Measures | None = None
    kinds: Sequence[str] = ()
    notes: Sequence[Caveat] = ()
    error: str = ""


class Worker:
    """A long-lived Segmenter. After `start`, several threads may call `segment` and `process`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.cancel, self._readers = threading.Event(), Readers()

    def start(self) -> None:
        s = self._settings
        self.segmenter = Segmenter(
            list(s.models), backend=s.backend, device=s.device, threads=s.threads, precision=s.precision
        )

    def close(self) -> None:
        self._readers.close()
        self.segmenter.close()

    def segment(self, scan: Scan, *, probabilities: bool = False) -> Result:
        """Models for another modality are left out. An implausible result is returned, with its `reasons`."""
        asked = self._settings.labels or self.segmenter.labels
        # Where no model is left, asking for them all gets the ModalityError that says why.
        labels = [label for label in self.segmenter.labels_for(scan) if label in asked] or list(asked)
        return self.segmenter.segment(
            scan, labels=labels, probabilities=probabilities, accept_implausible=True, cancel=self.cancel
        )

    def process(self, job: Job) -> Outcome:
        """Never raises: one scan must not end the batch, and a cluster would log the error with its paths."""
        try:
            result = self._result(job, read_found(job.found, self._settings.threads, self._readers.own))
            return self._write(job, result.with_options(self._settings.options))
        except ModalityError as error:
            return Outcome("skipped", notes=[Caveat("other_modality", str(error))])
        except Exception as error:
            return Outcome("failed", error=_one_line(error))

    def _result(self, job: Job, scan: Scan) -> Result:
        if job.stored and job.stored.measures:
            return job.stored.result(job.stored.measures.restore(scan, self._settings.models))
        result = self.segment(scan, probabilities=any(KINDS[kind].needs_probabilities for kind in job.kinds))
        return job.stored.result(result) if job.stored else result

    def _write(self, job: Job, result: Result) -> Outcome:
        outcome = Outcome("done", Measures.of(result))
        for kind in FOR_REVIEW if self._settings.refuses(result.reasons) else job.kinds:
            try:
                result.save_as(kind, job.draft(kind))
            except Exception as error:
                if kind == "mask":
                    raise
                outcome = replace(outcome, error=outcome.error or f"no {kind.replace('_', '-')}: {_one_line(error)}")
            else:
                outcome = replace(outcome, kinds=(*outcome.kinds, kind))
        return outcome


def _one_line(error: Exception) -> str:
    return str(error) if isinstance(error, SegmentationError) else f"{type(error).__name__}: {error}"
