"""`cohort.html`: every result's preview, the least plausible first. It has no script, and loads only those pictures."""

import os
from collections import Counter
from collections.abc import Sequence
from html import escape
from pathlib import Path
from urllib.parse import quote

from runtime.batch.record import Record

PAGE = "cohort.html"
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src 'self' file:; style-src 'unsafe-inline'">
<title>slabseg: cohort review</title>
<style>
  body { margin: 1.5rem; background: #16181c; color: #e8eaed; font: 15px/1.45 system-ui, sans-serif; }
  h1 { margin: 0; font-size: 1.4rem; }
  main { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(min(32rem, 100%), 1fr)); }
  article { padding: 0.75rem; border-top: 4px solid #555b66; background: #23262d; overflow-wrap: anywhere; }
  h2 { margin: 0; font-size: 1rem; }
  article p, ul { margin: 0.3rem 0; }
  ul { padding-left: 1.2rem; color: #ffd479; }
  img { display: block; width: 100%; aspect-ratio: 4 / 3; margin-top: 0.5rem; object-fit: contain; background: #000; }
  small { color: #aab0ba; }
  .implausible { border-color: #ff6b6b; }
  .implausible h2 { color: #ff9c9c; }
  .edited { border-color: #74b9ff; }
</style>
<h1>Cohort review</h1>
"""
_GUIDE = "The least plausible come first. Doubt is how near a mask came to being refused, which happens above 1."


def write_page(path: Path, records: Sequence[Record], folder: Path) -> None:
    counts = Counter(record.status for record in records)
    tally = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
    ranked = sorted((record for record in records if record.result), key=_suspicion, reverse=True)
    cards = "".join(_card(record, rank, folder) for rank, record in enumerate(ranked, start=1))
    page = f"{_HEAD}<p>{tally}. {_GUIDE}</p>\n<main>\n{cards}</main>\n</html>\n"
    path.write_text(page, encoding="utf-8", errors="backslashreplace")


def _suspicion(record: Record) -> tuple[bool, bool, float, int]:
    """A mask without a doubt has passed no check. One that a person has corrected needs the least attention."""
    assert record.result
    doubt = record.result.doubt
    return (
        bool(record.result.reasons),
        record.status != "edited",
        1 if doubt is None else doubt,
        len(record.result.warnings),
    )


def _card(record: Record, rank: int, folder: Path) -> str:
    assert record.result
    status, doubt = record.status, record.result.doubt
    if status == "done" and record.result.reasons:
        status = "implausible"
    title = [f"{rank}. {status.capitalize()}", "accepted" * (status != record.status), doubt and f"doubt {doubt:.2f}"]
    facts = [record.stem, record.about.get("patient"), record.about.get("study")]
    caveats = "".join(f"<li>{escape(caveat)}</li>" for caveat in record.caveats)
    return (
        f'<article class="{status}"><h2>{", ".join(str(part) for part in title if part)}</h2>'
        f"<small>{escape(' · '.join(str(fact) for fact in facts if fact))}</small>"
        f"{_picture(record, folder)}<p>{escape(record.summary)}</p>{caveats and f'<ul>{caveats}</ul>'}</article>\n"
    )


def _picture(record: Record, folder: Path) -> str:
    name = record.file_name("preview")
    if not record.is_current("preview") or not (folder / name).exists():
        return "<p><small>No preview of this mask: run its batch with <code>--also preview</code>.</small></p>"
    link = quote(os.fsencode(name))
    return f'<a href="{link}"><img src="{link}" loading="lazy" alt="The mask, drawn on the scan"></a>'
