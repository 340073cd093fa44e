"""What the project's commands share."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence

from runtime.errors import SegmentationError

MODEL_HELP = "a shipped model's name (see slabseg info), or a .slabseg file"


def run_command(
    parser: argparse.ArgumentParser, action: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> int:
    """The exit status. A refusal is printed as one line."""
    arguments = parser.parse_args(argv)
    try:
        action(arguments)
    except (SegmentationError, OSError, MemoryError) as error:
        print(f"{parser.prog}: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def positive_integer(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def add_backend_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", default="auto", help="auto, tensorrt, onnxruntime, openvino or torch")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--threads", type=positive_integer, metavar="N", help="CPU threads (default: all cores)")
