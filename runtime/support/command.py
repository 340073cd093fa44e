"""What the project's commands share."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from runtime.errors import CancelledError, SegmentationError
from runtime.support.terminal import say

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
MODEL_HELP = "a shipped model's name (see slabseg info), or a .slabseg file"


def run_command(
    parser: argparse.ArgumentParser, action: Callable[[argparse.Namespace], int | None], argv: Sequence[str] | None
) -> int:
    """The exit status, which `action` may return. A refusal is printed as one line."""
    try:
        return action(parser.parse_args(argv)) or 0
    except (SegmentationError, OSError, MemoryError) as error:
        say(f"{parser.prog}: error: {str(error) or 'out of memory'}", to_stderr=True)
        return getattr(error, "exit_status", SegmentationError.exit_status)
    except KeyboardInterrupt:
        return CancelledError.exit_status


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def add_backend_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="auto", help="auto, or one that slabseg info lists")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=positive_integer, metavar="N", help="CPU threads (default: all cores)")
    parser.add_argument(
        "--precision", choices=("auto", "fp32"), default="auto", help="fp32 is slower, and the same on every CPU"
    )


def backend_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `Segmenter`."""
    return {name: getattr(arguments, name) for name in ("backend", "device", "threads", "precision")}
