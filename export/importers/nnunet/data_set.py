"""What dataset.json says of a model's channels and labels."""

import re
from typing import Any, NamedTuple

from runtime.errors import ModelError
from runtime.model.spec import Channel

_MR_NAMES = re.compile(r"(mri?|t1|t2|flair|adc|dwi|dce|swi)(?![a-z]{3})", re.IGNORECASE)
# Some of any CT's labelled voxels lie under this, and no MRI's do.
UNDER_WATER_HU = -20


class Classes(NamedTuple):
    """The mask value of each of a network's outputs, and the name of each value but 0."""

    values: tuple[int, ...]
    names: dict[int, str]
    are_regions: bool


def classes_of(data_set: dict[str, Any]) -> Classes:
    labels = {
        name: tuple(map(int, value)) if isinstance(value, list) else (int(value),)
        for name, value in data_set["labels"].items()
        if name != "ignore"
    }
    if any(len(values) > 1 for values in labels.values()):
        regions = [name for name, values in labels.items() if any(values)]
        order = tuple(map(int, data_set["regions_class_order"]))
        if len(order) != len(regions):
            raise ModelError(f"regions_class_order has {len(order)} entries, for {len(regions)} regions")
        return Classes(order, {value: name for value, name in zip(order, regions, strict=True) if value}, True)
    names = {values[0]: name for name, values in reversed(labels.items())}
    if sorted(names) != list(range(len(names))):
        raise ModelError(f"nnU-Net's labels count up from 0 without a gap, but these are {sorted(names)}")
    return Classes(tuple(range(len(names))), {value: name for value, name in names.items() if value}, False)


def channels_of(data_set: dict[str, Any], plans: dict[str, Any]) -> tuple[Channel, ...]:
    """A channel is often called CT just to get that normalisation, so its training values must agree with its name."""
    listed = data_set["modality"] if "modality" in data_set else data_set["channel_names"]
    names = [str(listed[key]) for key in sorted(listed, key=int)]
    measured = plans.get("foreground_intensity_properties_per_channel", {})
    channels = []
    for number, name in enumerate(names):
        is_hounsfield = measured.get(str(number), {}).get("min", 0) < UNDER_WATER_HU
        is_ct, is_mr = name.upper() == "CT" and is_hounsfield, _MR_NAMES.match(name) and not is_hounsfield
        distinct = name if names.count(name) == 1 else f"{name}_{number}"
        channels.append(Channel(distinct, "CT" if is_ct else "MR" if is_mr else "any"))
    return tuple(channels)
