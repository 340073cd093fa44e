"""What metadata.json says of a bundle's channels and classes. Any of it may be missing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from export.importers.monai.files import METADATA, read_config
from export.importers.onnx.description import MODALITIES
from runtime.model.spec import Channel


class Metadata:
    def __init__(self, root: Path) -> None:
        path = root / "configs" / METADATA
        self._content = read_config(path) if path.is_file() else {}
        self._input, self._output = self._end("inputs"), self._end("outputs")

    def text(self, key: str) -> str:
        value = self._content.get(key) or ""
        return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

    def channels(self, count: Any) -> tuple[Channel, ...]:
        """`count` is the network's own, where its settings show it."""
        count = count if isinstance(count, int) else int(self._input.get("num_channels", 1))
        modality = MODALITIES.get(str(self._input.get("modality")).upper(), "any")
        names = _distinct([_names(self._input).get(number, "channel") for number in range(count)], range(count))
        return tuple(Channel(name, modality) for name in names)

    @property
    def has_background(self) -> bool:
        return _names(self._output).get(0, "").lower() == "background"

    def labels(self, order: Sequence[int], values: Sequence[int]) -> dict[int, str]:
        """The name of each mask value, given to the classes in this order."""
        names, labels = _names(self._output), dict[int, list[str]]()
        # The list of a sigmoid's classes often describes the mask, and so begins with a background that is no class.
        shift = self.has_background and len(names) == len(order) + 1
        for number, value in zip(order, values, strict=True):
            if value:
                labels.setdefault(value, []).append(names.get(number + shift, f"label {value}"))
        return dict(zip(labels, _distinct([" + ".join(each) for each in labels.values()], list(labels)), strict=True))

    def class_count(self) -> int:
        return len(_names(self._output))

    def _end(self, side: str) -> dict[str, Any]:
        ends = self._content.get("network_data_format", {}).get(side, {})
        return dict(ends.get("image") or ends.get("pred") or next(iter(ends.values()), {}))


def _names(end: dict[str, Any]) -> dict[int, str]:
    return {int(key): str(name).strip() for key, name in end.get("channel_def", {}).items() if key.isdigit() and name}


def _distinct(names: list[str], numbers: Sequence[int]) -> list[str]:
    return [name if names.count(name) == 1 else f"{name}_{n}" for name, n in zip(names, numbers, strict=True)]
