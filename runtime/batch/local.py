"""Runs jobs in this process."""

from collections.abc import Generator, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice

from runtime.batch.worker import SCANS_AT_ONCE, Job, Outcome, Settings, Worker


def run_here(jobs: Iterator[Job], settings: Settings) -> Generator[tuple[Job, Outcome], None, None]:
    worker = Worker(settings)
    worker.start()
    running: dict[Future[Outcome], Job] = {}
    with closing(worker), ThreadPoolExecutor(SCANS_AT_ONCE) as pool:
        try:
            while True:
                running |= {pool.submit(worker.process, job): job for job in islice(jobs, SCANS_AT_ONCE - len(running))}
                if not running:
                    return
                for finished in wait(running, return_when=FIRST_COMPLETED).done:
                    yield running.pop(finished), finished.result()
        finally:
            worker.cancel.set()
