"""UIDs that follow from an output's content, so that a retry adds no second series and two masks share none."""

import hashlib
import uuid
from typing import NamedTuple

from runtime.errors import OutputError
from runtime.readers.guards import quietly
from runtime.support import software
from runtime.writers.dicom.source import source_header
from runtime.writers.findings import Findings
from runtime.writers.kinds import KINDS

_NAMESPACE = uuid.UUID("6f1b0c52-83d4-4f0e-9a57-2c1de7b9a3f4")


class Uids(NamedTuple):
    series: str
    instance: str


def derived_uid(*names: object) -> str:
    """A name-based UUID, under the root that the standard sets aside for UUIDs."""
    return f"2.25.{uuid.uuid5(_NAMESPACE, ascii(names)).int}"


@quietly()
def uids_of(result: Findings, kind: str) -> Uids:
    if kind not in (kinds := [name for name in KINDS if KINDS[name].needs_dicom]):
        raise OutputError(f"{kind!r} is no DICOM output; choose from {', '.join(kinds)}")
    frames = source_header(result.scan).frames
    content = (
        software.VERSION,
        [str(frames[0].instance.StudyInstanceUID), str(frames[0].instance.SeriesInstanceUID)],
        [(str(frame.instance.SOPInstanceUID), frame.number) for frame in frames],
        [(origin.spec.name, origin.sha256) for origin in result.models],
        result.mask_sha256,
        result.labels,
        result.caveat_lines,
        result.options.fingerprint,
    )
    digest = hashlib.sha256(ascii(content).encode()).hexdigest()
    return Uids(series=derived_uid(digest, kind, "series"), instance=derived_uid(digest, kind, "instance"))
