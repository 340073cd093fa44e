"""What a scan's outputs are called."""

import hashlib
import os
import re
from pathlib import Path

from runtime.batch.find.found import Found
from runtime.writers.kinds import KINDS

ENDINGS = {name.replace("_", "-"): kind.usual_ending for name, kind in KINDS.items()}
_DIGEST_LENGTH = 16
_OUTPUT_NAME = re.compile(rf".*\.[0-9a-f]{{{_DIGEST_LENGTH}}}\.slabseg-.*")


def output_stem(found: Found, root: Path, model_name: str) -> str:
    """The digest keeps scans apart on any file system. No other scan affects it, so it holds as an archive grows."""
    digest = hashlib.sha256(os.fsencode(f"{found.path}\0{found.series}\0{found.identity}")).hexdigest()
    readable = found.path.relative_to(root).as_posix() if found.path != root else root.name
    # At four bytes a letter at worst, these lengths stay within a file name's 255.
    return (
        f"{_plain(readable)[-40:].lstrip('_-') or 'scan'}.{digest[:_DIGEST_LENGTH]}.slabseg-{_plain(model_name)[:14]}"
    )


def is_output(path: Path) -> bool:
    """Whether any batch wrote this file. No such file is read as a scan, so no output can replace an input."""
    return any(_OUTPUT_NAME.fullmatch(name) for name in (path.name, Path(os.path.realpath(path)).name))


def _plain(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text)
