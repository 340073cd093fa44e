"""All that an output folder knows about one scan under one choice of models and labels. It is one row of the table."""

import json
from dataclasses import dataclass, field
from typing import Literal, Self

from runtime.batch.measures import Maker, Measured, Measures, with_codes
from runtime.caveats import Caveat
from runtime.writers.kinds import KINDS

Status = Literal["done", "edited", "implausible", "failed", "skipped", "pending"]
_MOST_VOLUMES_SHOWN = 6


@dataclass(kw_only=True, repr=False, eq=False)
class Record:
    """`scan_id` is the digest in its files' names, which start with `stem`. `setup` stands for models and labels."""

    scan_id: str
    setup: str
    models: list[Maker]
    labels: list[str] = field(default_factory=list)
    stem: str = ""

    # The scan, as last found. `about` is by the table's columns.
    root: str = ""
    about: dict[str, object] = field(default_factory=dict)

    # The latest attempt. `unsuited` is the input's fingerprint, if no model was for its modality.
    # `begun` is its turn, if it never ended well.
    status: Status = "pending"
    notes: list[Caveat] = field(default_factory=list)
    error: str = ""
    begun: int = 0
    unsuited: str = ""

    # The latest result, which a failed attempt leaves alone: of which input, and of which mask file.
    # `revision` counts the results.
    measures: Measures | None = None
    fingerprint: str = ""
    mask_sha256: str | None = None
    revision: int = 0

    # By kind of output: the contents that are the batch's own to replace, and the revision and options that it shows.
    written: dict[str, list[str]] = field(default_factory=dict)
    revisions: dict[str, int] = field(default_factory=dict)
    options: dict[str, str] = field(default_factory=dict)

    @property
    def result(self) -> Measures | None:
        """The measures, unless they are of an earlier state of things."""
        return self.measures if self.status in ("done", "edited", "implausible") else None

    @property
    def caveats(self) -> list[Caveat]:
        return [*(self.result.warnings if self.result else ()), *self.notes]

    @property
    def organs_found(self) -> list[Measured]:
        """An implausible mask has no volume that could be quoted."""
        organs = self.result.organs if self.result and self.status != "implausible" else ()
        return [organ for organ in organs if organ.ml]

    @property
    def summary(self) -> str:
        volumes = [f"{organ.name}: {organ.ml:.1f} ml" for organ in self.organs_found]
        return f"{len(volumes)} labels" if len(volumes) > _MOST_VOLUMES_SHOWN else ", ".join(volumes) or "no volume"

    def show_result(self, *, accept_implausible: bool) -> None:
        assert self.measures
        if self.measures.reasons and not accept_implausible:
            self.status = "implausible"
        else:
            self.status = "edited" if any(warning.code == "edited" for warning in self.measures.warnings) else "done"

    def file_name(self, kind: str) -> str:
        return self.stem + KINDS[kind].usual_ending

    def is_current(self, kind: str) -> bool:
        return self.revisions.get(kind) == self.revision

    def to_json(self) -> str:
        return json.dumps(vars(self) | {"notes": with_codes(self.notes)}, default=Measures.to_json)

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        stored["models"] = [Maker(*maker) for maker in stored["models"]]
        stored["notes"] = [Caveat(*note) for note in stored["notes"]]
        stored["measures"] = stored["measures"] and Measures.from_json(stored["measures"])
        return cls(**stored)
