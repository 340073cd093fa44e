"""Printing that can neither fail a job nor run a terminal's commands."""

import re
import sys
from contextlib import suppress

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(line: str, *, to_stderr: bool = False) -> None:
    """Control characters, and whatever the console cannot encode, are shown as escapes."""
    if (stream := sys.stderr if to_stderr else sys.stdout) is None:
        return
    inert = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], line)
    encoding = stream.encoding or "utf-8"
    with suppress(OSError, ValueError):  # A pipe's reader has gone, or the stream was closed.
        print(inert.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
