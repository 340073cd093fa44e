"""The per-user cache of compiled graphs. Loading one runs native code, so an entry must prove itself first."""

import hashlib
import logging
import math
import os
import time
from contextlib import suppress
from pathlib import Path

from runtime.errors import OutputError
from runtime.support.files import atomic_output

logger = logging.getLogger(__name__)
_DIGEST_BYTES = 32


def _folder() -> Path:
    if chosen := os.environ.get("SLABSEG_CACHE"):
        return Path(chosen)
    from platformdirs import user_cache_path

    return user_cache_path("slabseg", appauthor=False)


class CacheEntry:
    """The file for a `key`, which must hold all that the content depends on."""

    def __init__(self, kind: str, *key: object) -> None:
        self._key = repr(key).encode()
        self.path = _folder() / f"{hashlib.sha256(self._key).hexdigest()[:32]}.{kind}"

    def read(self, max_age: float = math.inf) -> bytes | None:
        """The content, or None if it is absent, damaged, too old, for another key, or open to others' writes."""
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                if os.name == "posix" and (status.st_uid not in (0, os.getuid()) or status.st_mode & 0o022):
                    return None
                if time.time() - status.st_mtime > max_age:
                    return None
                digest, content = file.read(_DIGEST_BYTES), file.read()
        except OSError:
            return None
        return content if digest == self._digest(content) else None

    def write(self, content: bytes) -> None:
        """A cache that cannot be written only costs time."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_output(self.path) as partial:
                partial.touch(mode=0o600)
                partial.write_bytes(self._digest(content) + content)
        except (OSError, OutputError):
            logger.info("the cache cannot be written, so the graph will be compiled again next time")

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _digest(self, content: bytes) -> bytes:
        digest = hashlib.sha256(self._key)
        digest.update(content)
        return digest.digest()
