"""Several models' labels as one set, and their masks of one scan as one result."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from runtime.caveats import Caveat
from runtime.errors import ModelError
from runtime.model.spec import ModelSpec
from runtime.pipeline.clean_up import remeasure
from runtime.pipeline.warnings import lasting_warnings, mask_warnings
from runtime.segmentation import Segmentation
from runtime.support.memory import zeros

MAX_VALUE = 255
# Neighbouring organs' outlines always cross a little.
NOTABLE_OVERLAP = 0.02


class Place(NamedTuple):
    """A model's labels among all: what is added to their values, and what each is called."""

    offset: int
    names: dict[str, str]


def place_labels(specs: Sequence[ModelSpec]) -> list[Place]:
    """Each model's values follow those of the models before. A name that is taken gets its model's added."""
    places: list[Place] = []
    offset, taken = 0, set[str]()
    for spec in specs:
        names = {label: f"{label} ({spec.name})" if label in taken else label for label in spec.labels}
        if taken & {*names.values()}:
            raise ModelError(f"too many of the models are called {spec.name} for their labels to be told apart")
        places.append(Place(offset, names))
        offset, taken = offset + max(spec.values), taken | {*names.values()}
    if offset > MAX_VALUE:
        raise ModelError(f"these models have {offset} labels together, and one mask holds {MAX_VALUE}")
    return places


def choose_labels(places: Sequence[Place], labels: Iterable[str] | None) -> dict[int, list[str] | None]:
    """For each model that must run, by its number: its own names for the labels asked for, or None for all."""
    if labels is None:
        return dict.fromkeys(range(len(places)))
    asked = {labels} if isinstance(labels, str) else set(labels)
    known = [name for place in places for name in place.names.values()]
    if (unknown := asked - set(known)) or not asked:
        problem = f"there is no label {min(map(repr, unknown))}" if unknown else "no label was named"
        raise ModelError(f"{problem}; choose from {', '.join(known)}")
    own = [[label for label, name in place.names.items() if name in asked] for place in places]
    return {number: names for number, names in enumerate(own) if names}


def merge(parts: Sequence[tuple[Place, Segmentation]]) -> Segmentation:
    """Where masks overlap, the earlier one keeps the voxel."""
    first = parts[0][1]
    if len(parts) == 1 and not parts[0][0].offset:
        return first
    mask, organs = zeros(first.mask.shape, np.uint8), []
    for (offset, names), part in parts:
        organs += [replace(organ, value=organ.value + offset, name=names[organ.name]) for organ in part.organs]
        if box := part.box:
            for plane, labels in zip(mask[box], part.mask[box], strict=True):
                np.add(labels, offset, out=plane, where=(labels > 0) & (plane == 0))
    results = [part for _, part in parts]
    maps = [part.probabilities for part in results if part.probabilities is not None]
    merged = replace(
        first,
        mask=mask,
        organs=remeasure(mask, organs, first.slices),
        models=tuple(origin for part in results for origin in part.models),
        probabilities=np.concatenate(maps) if maps else None,
        reasons=tuple(reason for part in results for reason in part.reasons),
        doubt=max((part.doubt for part in results if part.doubt is not None), default=None),
    )
    overlaps = [
        Caveat("overlap", f"{1 - now.voxels / was.voxels:.0%} of the {now.name} went to a model that was named earlier")
        for was, now in zip(organs, merged.organs, strict=True)
        if now.voxels < (1 - NOTABLE_OVERLAP) * was.voxels
    ]
    lasting = dict.fromkeys(warning for part in results for warning in lasting_warnings(part))
    return replace(merged, warnings=[*merged.reasons, *lasting, *overlaps, *mask_warnings(merged)])
