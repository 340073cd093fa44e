"""A trusted bundle's config. Only the entries that the import needs are evaluated, and nothing is built unasked."""

import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from monai.bundle import ConfigComponent, ConfigParser

from runtime.errors import ModelError


@dataclass(frozen=True)
class Component:
    """What an entry with a `_target_` would build."""

    target: str
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        """MONAI's own go by their short names, and the bundle's keep their module."""
        return self.target.rpartition(".")[2] if self.target.startswith("monai.") else self.target

    def to(self, *_: object, **__: object) -> "Component":
        """Configs move their network to a device."""
        return self

    cuda = cpu = eval = to

    def build(self) -> Any:
        return ConfigComponent({"_target_": self.target, **_built(self.arguments)}).instantiate()


class Config:
    def __init__(self, content: dict[str, Any], root: Path) -> None:
        self._parser = ConfigParser(content | {"bundle_root": root.as_posix()})
        with explained("config cannot be read"):
            self._parser.resolve_macro_and_relative_ids()
        self._targets = dict(_components(self._parser.get(), ""))
        for key, target in self._targets.items():
            self._parser[f"{key}::_target_"] = partial(_record, target)

    def keys_of(self, name: str) -> list[str]:
        """The entries that build such a component, and are not disabled."""
        keys = [key for key, target in self._targets.items() if Component(target, {}).name == name]
        return [key for key in keys if str(self.value(self.find(key, "_disabled_"))).lower() != "true"]

    def target_of(self, key: str) -> str:
        return Component(self._targets.get(key, "Python expression"), {}).name

    def find(self, *path: str) -> str | None:
        """The key of the entry that this path leads to through references, without evaluating anything."""
        key = ""
        for name in path:
            key = f"{key}::{name}" if key else name
            for _ in self._targets:  # References may run in a circle.
                if isinstance(entry := self._parser.get(key), str) and entry.startswith("@"):
                    key = entry[1:].replace("#", "::")
        return None if self._parser.get(key) is None else key

    def value(self, key: str | None) -> Any:
        with explained(f"entry {key} cannot be evaluated"):
            return key and self._parser.get_parsed_content(key)


@contextmanager
def running_in(root: Path) -> Iterator[None]:
    """As MONAI runs a bundle: from its folder, whose modules can be imported. PyTorch then loads only plain weights."""
    before = set(sys.modules)
    with (
        chdir(root),
        mock.patch.multiple(sys, path=[str(root), *sys.path], dont_write_bytecode=True),
        mock.patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1", HF_HUB_OFFLINE="1"),
    ):
        try:
            yield
        finally:
            own = {path.stem for path in root.iterdir()}
            for name in set(sys.modules) - before:
                if name.partition(".")[0] in own:  # Every bundle calls its package `scripts`.
                    del sys.modules[name]


@contextmanager
def explained(problem: str) -> Iterator[None]:
    """A bundle's code can raise anything, and MONAI wraps that in several layers."""
    try:
        yield
    except (ModelError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise ModelError(f"the bundle's {problem}: {type(cause).__name__}: {str(cause)[:400]}") from error


def _record(target: str, /, **arguments: Any) -> Component:
    return Component(target, arguments)


def _components(entry: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(entry, dict) and isinstance(entry.get("_target_"), str):
        yield key, entry["_target_"]
    children = entry.items() if isinstance(entry, dict) else enumerate(entry) if isinstance(entry, list) else ()
    for name, child in children:
        yield from _components(child, f"{key}::{name}" if key else str(name))


def _built(value: Any) -> Any:
    if isinstance(value, Component):
        return value.build()
    if isinstance(value, dict):
        return {key: _built(item) for key, item in value.items()}
    return type(value)(map(_built, value)) if type(value) in (list, tuple) else value
