"""A unit of work, and the states that it goes through."""

import secrets
from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, Field


class State(StrEnum):
    RECEIVING = "receiving"
    QUEUED = "queued"
    RUNNING = "running"
    SENDING = "sending"
    DONE = "done"
    WITHHELD = "withheld"
    FAILED = "failed"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    REPLACED = "replaced"


AWAITING_WORK = (State.RECEIVING, State.QUEUED, State.RUNNING)
UNFINISHED = (*AWAITING_WORK, State.SENDING)
Source = Literal["dicom", "upload", "call"]


def new_id() -> str:
    return secrets.token_hex(8)


def now() -> datetime:
    return datetime.now(UTC)


class Remark(BaseModel):
    """An error, a reason or a warning. Its `code` stays the same from version to version."""

    code: str
    message: str


class Findings(BaseModel):
    """What running a job showed."""

    volumes_ml: dict[str, float] = Field(
        default={}, description="Each label's volume. Not a finding if there are reasons."
    )
    reasons: list[Remark] = Field(default=[], description="Why the job failed, was skipped, or had its mask withheld.")
    warnings: list[Remark] = []
    outputs: list[str] = Field(default=[], description="The kinds of output that can be fetched.")


class Job(BaseModel):
    """One model on one volume. A job with no `model` is a survey: it chooses a DICOM study's jobs, and then goes.

    A "call" is an upload whose client waits for the mask. `study` and `series` name folders of the spool, and
    `volume` is the key of one volume in the series or upload.

    The jobs of one `slot` of a study answer the same question, so each replaces the one before. `fingerprint`
    stands for a job's input. `identity` stands for its result, whatever that replaces; `series_uid` is its SEG's.
    A result is `exposed` from the moment when any of it may have reached a destination.
    """

    id: str = Field(default_factory=new_id)
    study: str
    source: Source
    state: State
    created: datetime = Field(default_factory=now)
    updated: datetime = Field(default_factory=now)

    model: str = ""
    series: str = ""
    volume: str | None = None
    slot: str = ""
    fingerprint: str = ""
    about: str = ""
    wanted: list[str] = []
    accept_implausible: bool = False
    replaces: str | None = None
    note: str | None = None

    starts: int = 0
    crashes: int = 0
    findings: Findings = Findings()
    identity: str = ""
    series_uid: str = ""

    exposed: bool = False
    delivered: dict[str, list[str]] = {}
    delivery_errors: dict[str, str] = {}

    @property
    def is_survey(self) -> bool:
        return not self.model

    def __repr__(self) -> str:
        return f"Job({self.id}, {self.state})"


class Outcome(BaseModel):
    """What the worker makes of a job. A survey's `chosen` jobs take its place."""

    state: State
    findings: Findings = Findings()
    identity: str = ""
    series_uid: str = ""
    chosen: list[Job] = []

    @classmethod
    def failure(cls, code: str, message: str) -> "Outcome":
        return cls(state=State.FAILED, findings=Findings(reasons=[Remark(code=code, message=message)]))

    def failed_with(self, code: str) -> bool:
        return self.state == State.FAILED and self.findings.reasons[0].code == code


class ServedModel(BaseModel):
    name: str
    modality: str
    labels: dict[str, int] = Field(description="Each label's value in the mask.")
    sha256: str
    backend: str
