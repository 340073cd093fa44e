"""Segment in the background, show progress, and cancel on Ctrl-C or at a time limit.

python examples/progress_and_cancel.py head.nii.gz mask.nii.gz --model brain --seconds 30
"""

import argparse
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

from runtime import CancelledError, SegmentationError, Segmenter


def show(share: float) -> None:
    """Runs on the segmenting thread. An application with a window would post the value to its own."""
    print(f"{share:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan")
    parser.add_argument("mask")
    parser.add_argument("--model", default="brain")
    parser.add_argument("--seconds", type=float, help="cancel after this long")
    arguments = parser.parse_args()

    cancel = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: cancel.set())
    try:
        with Segmenter(arguments.model) as segmenter, ThreadPoolExecutor(1) as background:
            job = background.submit(segmenter.segment, arguments.scan, progress=show, cancel=cancel)
            if wait([job], arguments.seconds).not_done:
                cancel.set()
            result = job.result()
        result.save(arguments.mask)
    except CancelledError:
        sys.exit("cancelled")
    except SegmentationError as error:
        sys.exit(f"error: {error}")
    print(result.volumes_ml)


if __name__ == "__main__":
    main()
