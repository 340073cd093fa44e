"""Files that appear whole or not at all, and never over an input."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from runtime.errors import OutputError

PathLike = str | os.PathLike[str]


def check_output(path: PathLike, inputs: Iterable[Path] = ()) -> Path:
    """Refuse a destination that cannot be written, or that is one of the inputs under any name."""
    path = Path(path)
    try:
        if path.is_dir():
            raise OutputError(f"cannot write {path}: it is a folder")
        if not path.parent.is_dir():
            raise OutputError(f"cannot write {path}: the folder {path.parent} does not exist")
        if not os.access(path.parent, os.W_OK):
            raise OutputError(f"cannot write {path}: its folder is read-only")
        if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
            raise OutputError(f"will not write {path}: it is an input")
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error
    return path


@contextmanager
def atomic_output(path: PathLike, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with the same ending, and rename it to `path` on success."""
    path = check_output(path, inputs)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{''.join(path.suffixes[-2:])[-20:]}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)
