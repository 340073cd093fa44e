"""What is unusual about a mask, said once for all of its labels."""

from collections.abc import Iterator, Sequence

from runtime.caveats import Caveat, code_of
from runtime.segmentation import Organ, Segmentation

NAMES_LISTED = 4
# They describe one mask, so they do not carry over to a correction of it.
_OF_THE_MASK = ("absent", "cut_off", "slice_range", "removed", "edited")


def mask_warnings(result: Segmentation) -> Iterator[Caveat]:
    count, slices = len(result.mask), result.slices
    if len(slices) < count:
        yield Caveat("slice_range", f"only slices {slices.start} to {slices.stop - 1} of {count} were segmented")
    if absent := [organ for organ in result.organs if not organ.voxels]:
        yield Caveat("absent", f"no {_listed(absent, 'or')} was found")
    if cut := [organ for organ in result.organs if organ.cut_off]:
        message = f"the {_listed(cut, 'and')} mask is cut off by the edge of the view: its volume is of the part seen"
        yield Caveat("cut_off", message)


def after_edit(before: Segmentation, after: Segmentation) -> list[str]:
    kept = [text for text in before.warnings if code_of(text) not in _OF_THE_MASK and text not in before.reasons]
    return [*kept, Caveat("edited", "the mask was edited after the model made it"), *mask_warnings(after)]


def _listed(organs: Sequence[Organ], conjunction: str) -> str:
    names = [organ.name for organ in organs]
    if len(names) > NAMES_LISTED:
        names[NAMES_LISTED - 1 :] = [f"{len(names) - NAMES_LISTED + 1} more"]
    return f"{', '.join(names[:-1])} {conjunction} {names[-1]}" if names[1:] else names[0]
