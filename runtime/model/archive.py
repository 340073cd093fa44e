"""The zip that a model file is: a manifest, and members whose checksums it lists."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from runtime.errors import ModelError
from runtime.support.long_paths import real_path, unlimited

MANIFEST = "manifest.json"


class MembersOnDisk(Mapping[str, bytes]):
    """Reads a member when it is asked for, as an imported model's networks may take gigabytes."""

    def __init__(self, path: Path, checksums: Mapping[str, str]) -> None:
        self._path, self._checksums = real_path(unlimited(path)), checksums

    def __getitem__(self, name: str) -> bytes:
        checksum = self._checksums[name]
        with blamed_on(str(self._path)):
            try:
                with zipfile.ZipFile(self._path) as archive:
                    content = archive.read(name)
            except (OSError, KeyError):
                content = b""
        if hashlib.sha256(content).hexdigest() != checksum:
            raise ModelError(f"the model {self._path} was changed or removed while it was in use")
        return content

    def __iter__(self) -> Iterator[str]:
        return iter(self._checksums)

    def __len__(self) -> int:
        return len(self._checksums)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """A worker on another machine may not see the file."""
        return dict, (dict(self),)


def sha256_of(file: Any) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()


def check_members(archive: zipfile.ZipFile, checksums: Mapping[str, str]) -> None:
    for name, checksum in checksums.items():
        with archive.open(name) as member:
            if sha256_of(member) != checksum:
                raise ValueError(f"the checksum of {name} is wrong")


def npy_bytes(array: np.ndarray) -> bytes:
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def zipped(manifest: dict[str, Any], members: Mapping[str, bytes]) -> bytes:
    """The same content always gives the same bytes."""
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in members.items()}
    listed = json.dumps(manifest | {"sha256": checksums}, indent=1).encode()
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in {MANIFEST: listed, **members}.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


@contextmanager
def blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, MemoryError):
        raise
    except Exception as error:  # zipfile, json, NumPy and protobuf each have their own ways to fail.
        raise ModelError(f"{name} is damaged, or is not a slabseg model: {error}") from error
