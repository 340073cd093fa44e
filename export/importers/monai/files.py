"""Finding a bundle in a folder or a zip. Nothing here runs any of it."""

import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from export.importers.nnunet.folder import Place
from runtime.errors import ModelError

CONFIGS = ("inference.json", "inference.yaml", "inference.yml")
METADATA = "metadata.json"
MAX_UNPACKED_BYTES, MAX_MEMBERS = 2**33, 10_000


def find_bundles(source: Path) -> list[Place]:
    """`source` is a bundle's folder, the folder above it, or a zip of either."""
    try:
        top: Place = source.resolve() if source.is_dir() else zipfile.Path(source)
    except zipfile.BadZipFile:
        return []
    if _is_bundle(top):
        return [top]
    return [child for child in top.iterdir() if child.is_dir() and _is_bundle(child)]


def _is_bundle(place: Place) -> bool:
    return any((place / "configs" / name).exists() for name in (*CONFIGS, METADATA))


@contextmanager
def unpacked(bundle: Place) -> Iterator[Path]:
    """Its folder. A zip is unpacked for a while, since a config names files and modules by their paths."""
    if isinstance(bundle, Path):
        yield bundle
        return
    archive = bundle.root
    members = [member for member in archive.infolist() if member.filename.startswith(bundle.at)]
    if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
        raise ModelError(f"{archive.filename} holds over {MAX_MEMBERS:,} files or {MAX_UNPACKED_BYTES >> 30} GiB")
    with archive, tempfile.TemporaryDirectory(prefix="slabseg-") as folder:
        try:
            archive.extractall(folder, members)
        except Exception as error:  # Each of a zip's compressions fails in its own way.
            raise ModelError(f"cannot unpack {archive.filename}: {error}") from error
        yield Path(folder, bundle.at)


def inference_config(root: Path) -> Path:
    for name in CONFIGS:
        if (path := root / "configs" / name).is_file():
            return path
    raise ModelError(f"the bundle does not say how it is run: its configs folder has none of {', '.join(CONFIGS)}")


def read_config(path: Path) -> dict[str, Any]:
    """Plain data, whose Python is still text."""
    import yaml

    try:
        content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except (ValueError, yaml.YAMLError) as error:
        raise ModelError(f"the bundle's {path.name} cannot be read: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"the bundle's {path.name} holds no settings")
    return content


def licence_of(root: Path) -> str | None:
    """The opening of its licence file, which names the licence."""
    for path in sorted(root.glob("LICEN[CS]E*")):
        opening = path.read_text(encoding="utf-8-sig", errors="replace").strip().splitlines()[:2]
        return f"{' '.join(' '.join(opening).split())[:200]} (see the bundle's {path.name})"
    return None
