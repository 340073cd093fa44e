"""What is left to do for a scan, given its record and what is in the output folder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from runtime.batch.find.found import Found
from runtime.batch.inputs import fingerprint
from runtime.batch.outputs import content, may_replace
from runtime.batch.record import Record
from runtime.batch.stored import StoredMask
from runtime.batch.worker import FOR_REVIEW, Job, Settings
from runtime.caveats import Caveat
from runtime.writers.kinds import KINDS


@dataclass(frozen=True, kw_only=True)
class Planner:
    folder: Path
    drafts: Path
    settings: Settings
    also: Sequence[str]
    # The volumes of one series or zip follow each other, and share their files.
    _fingerprint: Callable[[tuple[Path, ...]], str] = field(default_factory=lambda: lru_cache(1)(fingerprint))

    def job(self, record: Record, found: Found) -> Job | None:
        """None if nothing is left. Either way, it brings the record's status and notes up to date."""
        state = self._fingerprint(found.on_disk)
        if record.status == "skipped" and record.unsuited == state:
            return None
        record.notes, record.error = [note for note in record.notes if note.code == "ran_twice"], ""
        mask = self._stored_mask(record, scan_has_changed=record.fingerprint != state)

        def job(kinds: list[str], stored: StoredMask | None) -> Job:
            return Job(stem=record.stem, found=found, fingerprint=state, drafts=self.drafts, kinds=kinds, stored=stored)

        if record.fingerprint == state and self._stands(record, mask):
            record.show_result(accept_implausible=self.settings.accept_implausible)
            if not (kinds := self._kinds(record, found, mask)):
                return None
            if mask and not any(KINDS[kind].needs_probabilities for kind in kinds):
                return job(kinds, mask)
        record.status, record.notes = "pending", []
        kinds = self._kinds(record, found, mask)
        return job(kinds, mask) if mask and mask.is_users else job(["mask", *kinds], None)

    def _stored_mask(self, record: Record, *, scan_has_changed: bool) -> StoredMask | None:
        """None unless the file is the user's, or that of the latest result."""
        path = self.folder / record.file_name("mask")
        if (digest := content(path)) is None:
            return None
        is_users = digest not in record.written.get("mask", ())
        if not is_users and digest != record.mask_sha256:
            return None
        return StoredMask(
            path=path,
            sha256=digest,
            measures=record.measures,
            is_users=is_users,
            needs_measuring=digest != record.mask_sha256 or scan_has_changed,
            scan_has_changed=scan_has_changed and record.measures is not None,
        )

    def _stands(self, record: Record, mask: StoredMask | None) -> bool:
        """Whether the latest result, which is of this very scan, is what the run asks for."""
        if not (measures := record.measures):
            return False
        if mask and mask.is_users:
            return not mask.needs_measuring
        if self.settings.precision == "fp32" and any(model.precision != "fp32" for model in measures.models):
            return False
        return mask is not None or self.settings.refuses(measures.reasons)

    def _kinds(self, record: Record, found: Found, mask: StoredMask | None) -> list[str]:
        """Other than the mask: those that are due, and that nothing stands in the way of."""
        kinds = []
        for kind in FOR_REVIEW if record.status == "implausible" else KINDS:
            if kind != "mask" and self._is_due(kind, record):
                if obstacle := self._obstacle(kind, record, found, mask):
                    record.notes.append(obstacle)
                else:
                    kinds.append(kind)
        return kinds

    def _is_due(self, kind: str, record: Record) -> bool:
        """A kind that was not asked for is renewed only where it would disagree with the others."""
        path = self.folder / record.file_name(kind)
        is_asked = kind in self.also or record.status == "implausible"
        if not (path.exists() and path.stat().st_size):
            return is_asked
        if record.status == "pending" or not record.is_current(kind):
            return is_asked or kind in record.written
        # DICOM outputs refer to each other by UIDs that depend on the options.
        goes_with_asked = KINDS[kind].needs_dicom and any(KINDS[other].needs_dicom for other in self.also)
        return (is_asked or goes_with_asked) and record.options.get(kind, "") != self.settings.options.fingerprint

    def _obstacle(self, kind: str, record: Record, found: Found, mask: StoredMask | None) -> Caveat | None:
        name = kind.replace("_", "-")
        if KINDS[kind].needs_dicom and found.info and not found.series:
            return Caveat("needs_dicom", f"no {name} was written, since the scan is not DICOM")
        if KINDS[kind].needs_probabilities and mask and mask.is_users:
            return Caveat("no_probabilities", "a corrected mask has no probabilities")
        if not may_replace(self.folder / record.file_name(kind), record.written.get(kind, ())):
            return Caveat("output_kept", f"the {name} file is not as the batch left it, so it was kept")
        return None
