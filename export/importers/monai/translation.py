"""Handing MONAI's components to our functions for them, so that no setting is dropped without a word."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import monai.inferers
import monai.transforms

from export.importers.monai.config import Component, explained
from runtime.errors import ModelError

# These change where or how quickly MONAI computes, or what it records.
_HARMLESS = {
    "allow_missing_keys", "buffer_dim", "buffer_steps", "cache_roi_weight_map", "cpu_thresh", "device",
    "end_coord_key", "ensure_same_shape", "keys", "meta_key_postfix", "meta_keys", "orig_meta_keys", "progress",
    "start_coord_key", "sw_batch_size", "sw_device", "to_tensor", "track_meta",
}  # fmt: skip
# These may hold one value for each of a transform's keys.
_FOR_EACH_KEY = {
    "align_corners", "anti_aliasing", "argmax", "dtype", "func", "mode", "nearest_interp", "orig_keys", "padding_mode",
    "rounding", "scale_extent", "sigmoid", "softmax", "threshold", "to_onehot",
}  # fmt: skip
BOOKKEEPING = (
    "AddChanneld", "AsChannelFirstd", "CastToTyped", "DataStatsd", "DeleteItemsd", "EnsureChannelFirstd", "EnsureTyped",
    "FromMetaTensord", "Identityd", "SelectItemsd", "ToDeviced", "ToMetaTensord", "ToNumpyd", "ToTensord",
)  # fmt: skip


def transforms_in(entry: Any) -> Iterator[Component]:
    """In their order, however they are nested, and under one of each transform's three names."""
    if isinstance(entry, list | tuple):
        for item in entry:
            yield from transforms_in(item)
    elif isinstance(entry, Component) and entry.name == "Compose":
        if entry.arguments.get("lazy"):
            raise ModelError("a lazy Compose merges its transforms, and cannot be imported")
        yield from transforms_in(entry.arguments.get("transforms"))
    elif isinstance(entry, Component):
        name = entry.name if "." in entry.name else re.sub("D(ict)?$", "d", entry.name)
        yield Component(name, entry.arguments)
    elif entry is not None:
        raise ModelError(f"the transform {type(entry).__name__} is made by Python, and so cannot be imported")


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else [value]


def per_axis(value: Any, axes: int = 3) -> tuple[Any, ...]:
    values = listed(value)
    if len(values) not in (1, axes):
        raise ValueError(f"{value} is not one number for each of {axes} axes")
    return tuple(values * (axes // len(values)))


def apply(transform: Component, handlers: Mapping[str, Callable[..., None]], key: str) -> None:
    """Call the transform's handler, unless it leaves this entry of the data alone."""
    if transform.name not in handlers:
        raise ModelError(f"the transform {transform.name} cannot be imported")
    keys = listed(transform.arguments.get("keys", key))
    if key in keys:
        own = {
            name: value[keys.index(key)]
            for name, value in transform.arguments.items()
            if name in _FOR_EACH_KEY and isinstance(value, list | tuple) and len(value) == len(keys)
        }
        translate(Component(transform.name, transform.arguments | own), handlers[transform.name])


def translate(component: Component, handler: Callable[..., Any]) -> Any:
    """An argument that the handler does not take must be harmless, or have MONAI's default."""
    taken, given = inspect.signature(handler).parameters, component.arguments
    theirs = getattr(monai.transforms, component.name, None) or getattr(monai.inferers, component.name, None)
    defaults = {name: each.default for name, each in inspect.signature(theirs).parameters.items()} if theirs else {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in taken.values())
    for name in [] if takes_any else sorted(given.keys() - taken.keys() - _HARMLESS):
        is_float = name == "dtype" and is_precise(given[name])
        if not is_float and (name not in defaults or listed(given[name]) != listed(defaults[name])):
            raise ModelError(f"{component.name} cannot be imported with {name} = {given[name]!r}")
    try:
        with explained(f"{component.name} has invalid settings"):
            return handler(**{name: value for name, value in given.items() if name in taken})
    except ModelError as error:
        raise error if component.name in str(error) else ModelError(f"{component.name}: {error}") from None


def is_precise(dtype: Any) -> bool:
    return dtype is None or bool(re.search(r"float(32|64)?\b|double", str(dtype)))
