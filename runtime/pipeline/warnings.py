"""What is unusual about a mask, said once for all of its labels."""

from collections.abc import Iterator, Sequence

from runtime.caveats import Caveat, code_of
from runtime.segmentation import Organ, Segmentation

NAMES_LISTED = 4
# Specks are what clean-up is for. The report counts them all.
NOTABLE_REMOVED_SHARE, NOTABLE_REMOVED_ML = 0.05, 5
# They describe one mask, so they do not carry over to a correction of it.
_OF_THE_MASK = ("absent", "cut_off", "slice_range", "removed", "overlap", "edited")


def mask_warnings(result: Segmentation) -> Iterator[Caveat]:
    count, slices = len(result.mask), result.slices
    if len(slices) < count:
        yield Caveat("slice_range", f"only slices {slices.start} to {slices.stop - 1} of {count} were segmented")
    if absent := [organ for organ in result.organs if not organ.voxels]:
        yield Caveat("absent", f"no {_listed(absent, 'or')} was found")
    if cut := [organ for organ in result.organs if organ.cut_off and not _is_usually_cut_off(organ, result)]:
        message = f"the {_listed(cut, 'and')} mask is cut off by the edge of the view: its volume is of the part seen"
        yield Caveat("cut_off", message)
    if trimmed := [organ for organ in result.organs if _lost_much(organ, result.scan.voxel_ml)]:
        millilitres = sum(organ.removed_voxels for organ in trimmed) * result.scan.voxel_ml
        yield Caveat("removed", f"clean-up removed {millilitres:,.0f} ml of stray {_listed(trimmed, 'and')}")


def lasting_warnings(result: Segmentation) -> list[str]:
    """Those about the scan, the model and the backend."""
    return [text for text in result.warnings if code_of(text) not in _OF_THE_MASK and text not in result.reasons]


def after_edit(before: Segmentation, after: Segmentation) -> list[str]:
    return [
        *lasting_warnings(before),
        Caveat("edited", "the mask was edited after the model made it"),
        *mask_warnings(after),
    ]


def _is_usually_cut_off(organ: Organ, result: Segmentation) -> bool:
    """A warning that every spine got would teach its readers to ignore it."""
    return any(
        limits.usually_cut_off and organ.name in (label, f"{label} ({spec.name})")
        for spec in (origin.spec for origin in result.models)
        if spec.limits and spec.name == organ.model
        for label, limits in zip(spec.labels, spec.limits.labels, strict=True)
    )


def _lost_much(organ: Organ, voxel_ml: float) -> bool:
    return organ.removed_voxels > max(NOTABLE_REMOVED_SHARE * organ.voxels, NOTABLE_REMOVED_ML / voxel_ml)


def _listed(organs: Sequence[Organ], conjunction: str) -> str:
    names = [organ.name for organ in organs]
    if len(names) > NAMES_LISTED:
        names[NAMES_LISTED - 1 :] = [f"{len(names) - NAMES_LISTED + 1} more"]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if names[1:] else names[0]
