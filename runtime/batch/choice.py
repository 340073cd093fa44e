"""Which of an archive's scans a run segments, and the listing of that choice."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from runtime.batch.find.folders import find_scans
from runtime.batch.find.found import Found
from runtime.batch.names import is_output
from runtime.batch.rules import SeriesRules, thickness_of
from runtime.caveats import Caveat
from runtime.errors import SegmentationError
from runtime.model.file import Model
from runtime.support.terminal import say


class Choice(NamedTuple):
    """`objection` says why the scan is skipped, if it is."""

    found: Found
    objection: Caveat | None


def choose_scans(root: Path, rules: SeriesRules, models: Iterable[Model]) -> list[Choice]:
    """A scan whose headers cannot be read is chosen, so that its failure shows."""
    say("looking for scans", to_stderr=True)
    if not (scans := find_scans(root, ignore=is_output)):
        raise SegmentationError(f"{root} holds no scan")
    volumes = [scan.info for scan in scans if scan.info]
    suited = {model.spec.modality for model in models}
    for_models = SeriesRules(modalities=sorted(suited) if suited <= {"CT", "MR"} else ())
    objections = iter(zip(for_models.objections(volumes), rules.objections(volumes), strict=True))
    choices = []
    for scan in scans:
        if scan.info:
            of_models, of_rules = next(objections)
            choices.append(Choice(scan, of_models or of_rules))
        else:
            choices.append(Choice(scan, Caveat("no_volume", scan.skipped) if scan.skipped else None))
    return choices


def list_choices(choices: Sequence[Choice], root: Path) -> None:
    """One line for each, in columns that tabs separate."""
    say("choice\tscan\tseries\tmodality\tslices\tthickness_mm\tdescription\treason")
    for found, objection in choices:
        info, problem = found.info, found.problem or (found.info and found.info.problem)
        cells = [
            "skip" if objection else "segment",
            found.path.relative_to(root).as_posix(),
            found.series,
            *([info.modality, info.slice_count, f"{thickness_of(info):.3g}", info.description] if info else [""] * 4),
            objection or (problem and f"it will fail: {problem}"),
        ]
        say("\t".join(str(cell or "").replace("\t", " ").replace("\n", " ") for cell in cells))
    chosen = sum(not choice.objection for choice in choices)
    say(f"{chosen} to segment, {len(choices) - chosen} to skip; nothing was written", to_stderr=True)
