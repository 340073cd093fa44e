"""A file's content, held by the application."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from runtime.readers.entries import Entry


@dataclass(frozen=True)
class InMemory(Entry):
    """Its path is only what messages call it. `origin` is the file that it was read from."""

    content: bytes = field(compare=False, repr=False)
    origin: Path | None = field(default=None, repr=False)

    @property
    def on_disk(self) -> Path | None:
        return self.origin

    @property
    def size(self) -> int:
        return len(self.content)

    def open(self) -> IO[bytes]:
        stream: Any = io.BytesIO(self.content)
        return io.BufferedReader(stream)

    def beside(self, name: str) -> Entry | None:
        return None

    def neighbours(self) -> list[Entry]:
        return [self]
