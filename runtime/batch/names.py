"""What a scan's outputs are called."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path

from runtime.batch.find.found import Found
from runtime.support.long_paths import real_path

_DIGEST_LENGTH = 16
_OUTPUT_NAME = re.compile(rf".*\.(?P<scan>[0-9a-f]{{{_DIGEST_LENGTH}}})\.slabseg-(?P<tag>[^.]*).*", re.DOTALL)
# With the digest, a tag's own digest and an ending, these stay within a file name's 255 bytes.
_MOST_PATH_LETTERS, _MOST_TAG_BYTES = 40, 36


def scan_id(found: Found) -> str:
    """It keeps scans apart on any file system. No other scan affects it, so it holds as an archive grows."""
    identity = f"{found.path}\0{found.series}\0{found.identity}"
    return hashlib.sha256(os.fsencode(identity)).hexdigest()[:_DIGEST_LENGTH]


def setup_id(model_hashes: Sequence[str], labels: Iterable[str] | None) -> str:
    """The same for every run whose masks mean the same."""
    return hashlib.sha256(json.dumps([model_hashes, sorted(set(labels or ()))]).encode()).hexdigest()


def is_output(path: Path) -> bool:
    """Whether any batch wrote this file. No such file is read as a scan, so no output can replace an input."""
    return any(_OUTPUT_NAME.fullmatch(name) for name in (path.name, real_path(path).name))


def scan_and_tag(name: str) -> tuple[str, str] | None:
    """Of an output's name or stem. The tag is what follows "slabseg-"."""
    return (match["scan"], match["tag"]) if (match := _OUTPUT_NAME.fullmatch(name)) else None


class Namer:
    """Gives one setup's scans stems that nothing else in the folder has, in any letter case.

    `own` are the stems that it has already. `taken` are all stems and file names in the folder.
    """

    def __init__(self, model_names: Sequence[str], setup: str, *, own: Iterable[str], taken: Iterable[str]) -> None:
        joined = "+".join(map(plain, model_names))
        self._usual, self._digest = joined.encode()[:_MOST_TAG_BYTES].decode(errors="ignore"), setup[:6]
        self._own_tags = sorted({tag for _, tag in filter(None, map(scan_and_tag, own))})
        self._taken = set(filter(None, (scan_and_tag(name.casefold()) for name in taken)))
        self._taken_tags = {tag for _, tag in self._taken}

    def stem(self, found: Found, root: Path) -> str:
        scan = scan_id(found)
        tag = next(tag for tag in self._tags() if (scan, tag.casefold()) not in self._taken)
        readable = found.path.relative_to(root).as_posix() if found.path != root else root.name
        return f"{plain(readable)[-_MOST_PATH_LETTERS:].lstrip('_-') or 'scan'}.{scan}.slabseg-{tag}"

    def _tags(self) -> Iterator[str]:
        yield from self._own_tags
        marked = f"{self._usual}-{self._digest}"
        for tag in chain([self._usual, marked], (f"{marked}-{number}" for number in count(2))):
            if tag.casefold() not in self._taken_tags:
                yield tag


def plain(text: str) -> str:
    return re.sub(r"[^\w-]+", "_", text)
