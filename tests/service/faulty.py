"""`slabseg`, except that a scan's width can stand for a fault. The worker's process imports this module too."""

import os
import sys
import time

from runtime.cli import main

KILLS, HANGS, WAITS_TO_BE_CANCELLED = 31, 32, 33


def _add_faults():
    from runtime import Segmenter

    segment = Segmenter.segment

    def faulty(self, scan, *, cancel, **options):
        width = scan.voxels.shape[2]
        if width == KILLS:
            os._exit(137)
        if width == HANGS:
            time.sleep(100)
        if width == WAITS_TO_BE_CANCELLED:
            cancel.wait(100)
        return segment(self, scan, cancel=cancel, **options)

    Segmenter.segment = faulty


if __name__ == "__main__":
    sys.exit(main())
elif __name__ == "__mp_main__":
    _add_faults()
