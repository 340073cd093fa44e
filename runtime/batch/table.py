"""`volumes.csv`: one row for each record."""

from collections.abc import Sequence
from pathlib import Path

from runtime.batch.columns import IDENTIFIERS, SPACING
from runtime.batch.record import Record
from runtime.support.spreadsheet import write_csv

TABLE = "volumes.csv"


def write_table(path: Path, records: Sequence[Record], *, identifiers: bool) -> None:
    labels = list(dict.fromkeys(label for record in records for label in record.labels))
    header = [
        *("scan", "series", "status", "mask"),
        *(f"{label}_ml" for label in labels),
        *("warnings", "error", "codes", "doubt", "patient", "study", "modality", *SPACING, "slice_thickness_mm"),
        *(f"{label}_mean" for label in labels),
        *(f"{label}_cut_off" for label in labels),
        *("model", "model_sha256", "version", "backend", "device", "precision", "archive", "id"),
        *(IDENTIFIERS if identifiers else ()),
    ]
    write_csv(path, header, (map(cells.get, header) for cells in map(_cells, records)))


def _cells(record: Record) -> dict[str, object]:
    measures, caveats = record.result, record.caveats
    models = measures.models if measures else record.models
    cells = record.about | {
        "status": record.status,
        "warnings": " | ".join(caveats),
        "error": record.error,
        "codes": " ".join(dict.fromkeys(caveat.code for caveat in caveats)),
        "model": "+".join(model.name for model in models),
        "model_sha256": "+".join(model.sha256 for model in models),
        "id": record.scan_id,
    }
    if not measures:
        return cells
    cells |= {
        "mask": record.mask_sha256 and record.file_name("mask"),
        "doubt": _rounded(measures.doubt, 3),
        "version": measures.version,
        "backend": measures.backend,
        "device": measures.device,
        "precision": "+".join(dict.fromkeys(model.precision for model in models)),
    }
    cells |= {column: _rounded(mm, 4) for column, mm in zip(SPACING, measures.spacing, strict=False)}
    for organ in record.organs_found:
        cells[f"{organ.name}_ml"] = round(organ.ml, 3)
        cells[f"{organ.name}_mean"] = _rounded(organ.mean, 3)
        cells[f"{organ.name}_cut_off"] = None if organ.cut_off is None else str(organ.cut_off).lower()
    return cells


def _rounded(number: float | None, digits: int) -> float | None:
    return None if number is None else round(number, digits)
