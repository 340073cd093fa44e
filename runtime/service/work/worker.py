"""One job, from its files to its outputs. Everything that parses a scan runs here, in the worker's process."""

import errno
import re
import shutil
import threading
from collections.abc import Iterable
from importlib import import_module

from runtime.caveats import Caveat, code_of
from runtime.errors import ModelError, SegmentationError
from runtime.model.file import Model
from runtime.readers import read_scan
from runtime.scan import Scan
from runtime.segmenter import Segmenter, load_models
from runtime.service.jobs import Findings, Job, Outcome, Remark, ServedModel, State
from runtime.service.settings.config import Config
from runtime.service.settings.sections import USUAL_DICOM_KINDS
from runtime.service.spool import Spool, make_folder
from runtime.service.work.head_start import take_early_result, work_ahead
from runtime.service.work.survey import survey
from runtime.writers import check_outputs
from runtime.writers.kinds import KINDS

FOR_REVIEW = [name for name, kind in KINDS.items() if kind.for_review]
EMPTY = Caveat("empty", "the mask is empty")


class Worker:
    def __init__(self, config: Config) -> None:
        self._config, self._spool = config, Spool(config.spool)
        self._models = _by_name(load_models(config.models))
        if unknown := [rule.model for rule in config.rules if rule.model not in self._models]:
            raise ModelError(f"a rule names the model {unknown[0]!r}, but the models are {', '.join(self._models)}")
        self._segmenters = {
            name: Segmenter(
                model, backend=config.backend, device=config.device, threads=config.threads, precision=config.precision
            )
            for name, model in self._models.items()
        }
        for kind in (*USUAL_DICOM_KINDS, *FOR_REVIEW):  # So that the first study need not wait for their libraries.
            import_module(f"runtime.writers.{KINDS[kind].writer.partition(':')[0]}")

    def describe_models(self) -> list[ServedModel]:
        return [
            ServedModel(
                name=name,
                modality=segmenter.model.spec.modality,
                labels=segmenter.labels,
                sha256=segmenter.model.sha256,
                backend=segmenter.backend,
            )
            for name, segmenter in self._segmenters.items()
        ]

    def process(self, job: Job, cancel: threading.Event) -> Outcome:
        """Never raises."""
        try:
            outcome = self._work_on(job, cancel)
        except Exception as error:
            outcome = _outcome_of(error)
        # The spool's names mean nothing to a client.
        spooled = re.compile(re.escape(str(self._spool.studies)) + r"([\\/](series|upload|[0-9a-f]{16,}(\.dcm)?))+")
        for reason in outcome.findings.reasons:
            reason.message = spooled.sub(_name_of_spooled, reason.message)
        return outcome

    def _work_on(self, job: Job, cancel: threading.Event) -> Outcome:
        if not job.is_survey:
            return take_early_result(self._spool, job) or self._segment(job, cancel)
        outcome = survey(job, self._config, self._models)
        if job.state == State.RECEIVING:
            work_ahead(self._spool, job.study, outcome.chosen, lambda likely: self._segment(likely, cancel))
        return outcome

    def _segment(self, job: Job, cancel: threading.Event) -> Outcome:
        if job.model not in self._segmenters:
            raise ModelError(f"the model {job.model} is no longer served")
        shutil.rmtree(self._spool.results(job), ignore_errors=True)
        make_folder(self._spool.results(job))
        scan = self._read(job)
        check_outputs(scan, {kind: self._spool.output(job, kind) for kind in job.wanted})
        result = self._segmenters[job.model].segment(scan, accept_implausible=True, cancel=cancel)

        reasons = [] if job.accept_implausible else list(result.reasons)
        if job.source == "dicom" and result.box is None:
            reasons.insert(0, EMPTY)
        for_review = [] if job.source == "call" else FOR_REVIEW
        kinds = list(dict.fromkeys(for_review if reasons else job.wanted + for_review))
        findings = Findings(
            volumes_ml=result.volumes_ml,
            reasons=_remarks(reasons),
            warnings=_remarks(warning for warning in result.warnings if warning not in reasons),
            outputs=kinds,
        )
        outcome = Outcome(state=State.WITHHELD if reasons else State.DONE, findings=findings)
        if job.source == "dicom" and not reasons:
            outcome.identity = result.dicom_uids("dicom_seg").instance
            result = result.with_options(note=job.note) if job.note else result
            outcome.series_uid = result.dicom_uids("dicom_seg").series
        result.save_all({kind: self._spool.output(job, kind) for kind in kinds})
        return outcome

    def _read(self, job: Job) -> Scan:
        if job.source == "dicom":
            return read_scan(
                self._spool.series(job.study) / job.series, series=job.volume, threads=self._config.threads
            )
        with self._spool.upload(job.study).open("rb") as upload:
            return read_scan(upload, series=job.volume, threads=self._config.threads)


def _by_name(models: Iterable[Model]) -> dict[str, Model]:
    named: dict[str, Model] = {}
    for model in models:
        name = model.spec.name
        if named.setdefault(name, model) is not model:
            raise ModelError(f"two of the models are named {name}")
        if len(model.spec.channel_names) > 1:
            raise ModelError(f"the {name} model takes several scans at once, and the service gives it one")
        if model.spec.timing_only:
            raise ModelError(f"the {name} model has random weights, so it cannot be served")
    return named


def _outcome_of(error: Exception) -> Outcome:
    """A full disk is no fault of the job, which goes back into the queue."""
    if any(getattr(each, "errno", None) in (errno.ENOSPC, errno.EDQUOT) for each in (error, error.__cause__)):
        return Outcome(state=State.QUEUED)
    if isinstance(error, SegmentationError):
        return Outcome.failure(error.code, str(error))
    return Outcome.failure("failed", f"{type(error).__name__}: {error}")


def _remarks(warnings: Iterable[str]) -> list[Remark]:
    return [Remark(code=code_of(warning), message=str(warning)) for warning in warnings]


def _name_of_spooled(found: re.Match[str]) -> str:
    return "an instance" if found[0].endswith(".dcm") else "the upload" if found[0].endswith("upload") else "a series"
