"""Which series of a settled study each model runs on."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from runtime.batch.rules import thickness_of
from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.model.file import Model
from runtime.readers import list_volumes
from runtime.readers.description import VolumeInfo
from runtime.service.jobs import Findings, Job, Outcome, Remark, State
from runtime.service.settings.config import Config, Rule
from runtime.service.settings.sections import USUAL_DICOM_KINDS
from runtime.service.spool import Spool, digest

_MOST_REASONS = 40


class Candidate(NamedTuple):
    """`files` stands for the state of the volume's series, which lies in the `folder`."""

    folder: str
    files: str
    volume: VolumeInfo


def survey(job: Job, config: Config, models: Mapping[str, Model]) -> Outcome:
    candidates, reasons = _candidates(Spool(config.spool).series(job.study))
    chosen: dict[str, Job] = {}
    for number, rule in enumerate(config.rules or [Rule(model=name) for name in models]):
        model = models[rule.model]
        objections = rule.series_rules(model.spec.modality).objections([each.volume for each in candidates])
        for (folder, files, volume), objection in zip(candidates, objections, strict=True):
            if objection:
                reasons.append(_remark(objection, rule, volume))
                continue
            # A series' only volume gains a "-1" when a second one arrives.
            place = (
                (folder, (volume.key or "").removesuffix("-1")) if rule.series == "all" else (number, volume.modality)
            )
            fingerprint = digest(model.sha256, files, volume.key)
            chosen[fingerprint] = chosen.get(fingerprint) or Job(
                study=job.study,
                source="dicom",
                state=State.QUEUED,
                model=rule.model,
                series=folder,
                volume=volume.key,
                slot=digest(rule.model, place),
                fingerprint=fingerprint,
                about=_about(volume, show_patient=config.show_patients),
                wanted=_wanted(config),
            )
    if chosen:
        return Outcome(state=State.DONE, chosen=list(chosen.values()))
    return Outcome(state=State.SKIPPED, findings=Findings(reasons=reasons[:_MOST_REASONS]))


def _candidates(study: Path) -> tuple[list[Candidate], list[Remark]]:
    """Each series is read alone, so that the rest of its study cannot change its result."""
    candidates, reasons = [], []
    for folder in sorted(study.glob("*")):
        files = digest(sorted(_file_states(folder)))
        try:
            candidates += [Candidate(folder.name, files, volume) for volume in list_volumes(folder)]
        except ScanError as error:
            reasons.append(Remark(code="no_volume", message=str(error)))
    return candidates, reasons


def _file_states(folder: Path) -> Iterator[tuple[str, int, int]]:
    for path in folder.iterdir():
        status = path.stat()
        yield path.name, status.st_size, status.st_mtime_ns


def _wanted(config: Config) -> list[str]:
    kinds = [kind for destination in config.destinations for kind in destination.outputs] or USUAL_DICOM_KINDS
    return list(dict.fromkeys(kinds))


def _remark(objection: Caveat, rule: Rule, volume: VolumeInfo) -> Remark:
    return Remark(code=objection.code, message=f"not {rule.model} on {_series_name(volume)}: {objection}")


def _series_name(volume: VolumeInfo) -> str:
    return "a series" if volume.series_number is None else f"series {volume.series_number}"


def _about(volume: VolumeInfo, *, show_patient: bool) -> str:
    who = volume.identifiers
    parts = (
        *((who.patient_name, who.patient_id, who.accession_number) if show_patient else ()),
        f"{volume.modality or ''} {_series_name(volume)}",
        volume.description,
        *volume.phase,
        f"{volume.slice_count} slices of {thickness_of(volume):.3g} mm",
    )
    return ", ".join(part.strip()[:64] for part in parts if part)
