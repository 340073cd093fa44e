"""Runs jobs on a Ray cluster, and replaces the workers that die."""

from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NamedTuple

from runtime.batch.connection import connected_ray
from runtime.batch.worker import SCANS_AT_ONCE, Job, Outcome, Settings, Worker
from runtime.caveats import Caveat
from runtime.errors import BackendError

START_PATIENCE_S = 1800  # A first start may have to build a TensorRT engine.
RAN_TWICE = Caveat("ran_twice", "its first worker died, so it was run again")
DIED_TWICE = "two workers died on this scan, perhaps for lack of memory"


class Share(NamedTuple):
    """What one worker reserves."""

    cpus: int
    gpus: int


def run_on_cluster(
    jobs: Iterator[Job], count: int, settings: Settings, address: str
) -> Generator[tuple[Job, Outcome], None, None]:
    if settings.device.startswith("cuda:"):
        raise BackendError(f"Ray gives each worker its GPU: ask for the device cuda, not {settings.device}")
    with connected_ray(address) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield from _Crew(ray, settings, plan_shares(nodes, settings)[:count]).run(jobs)


def plan_shares(nodes: list[dict[str, float]], settings: Settings) -> list[Share]:
    """One worker for each GPU. Failing that, one for each node, or for each `threads` of its cores."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if gpus and settings.device != "cpu" and settings.backend != "openvino":
        return [Share(0, 1)] * gpus
    shares = []
    for cores in filter(None, (int(node.get("CPU", 0)) for node in nodes)):
        each = min(settings.threads or cores, cores)
        shares += [Share(each, 0)] * (cores // each)
    # The largest go first, while the nodes that fit them are free.
    return sorted(shares, reverse=True)


@dataclass(eq=False)
class _Seat:
    """A worker and its calls in flight, by their references. The call without a job is its start."""

    share: Share
    actor: Any
    calls: dict[Any, Job | None] = field(default_factory=dict)

    @property
    def is_ready(self) -> bool:
        return None not in self.calls.values()


class _Crew:
    def __init__(self, ray: ModuleType, settings: Settings, shares: list[Share]) -> None:
        self._ray, self._settings, self._remote = ray, settings, ray.remote(Worker)
        self._seats = list(map(self._hire, shares))
        self._retries: deque[Job] = deque()
        self._suspects: set[str] = set()
        self._why_no_worker = "the cluster has no CPU or GPU"

    def run(self, jobs: Iterator[Job]) -> Iterator[tuple[Job, Outcome]]:
        waiting = next(jobs, None)
        while waiting or self._retries or any(any(seat.calls.values()) for seat in self._seats):
            for seat in sorted(self._seats, key=lambda seat: len(seat.calls)):
                if self._retries:
                    # A retry runs alone, so that a second death shows which scan is to blame.
                    if not seat.calls:
                        self._send(seat, self._retries.popleft())
                    continue
                while waiting and self._has_room(seat):
                    self._send(seat, waiting)
                    waiting = next(jobs, None)
            yield from self._collect()

    def _hire(self, share: Share) -> _Seat:
        settings = replace(self._settings, threads=share.cpus or self._settings.threads)
        options = self._remote.options(num_cpus=share.cpus, num_gpus=share.gpus, max_concurrency=SCANS_AT_ONCE)
        actor = options.remote(settings)
        return _Seat(share, actor, {actor.start.remote(): None})

    def _has_room(self, seat: _Seat) -> bool:
        return len(seat.calls) < SCANS_AT_ONCE and all(j and j.stem not in self._suspects for j in seat.calls.values())

    def _send(self, seat: _Seat, job: Job) -> None:
        seat.calls[seat.actor.process.remote(job)] = job

    def _collect(self) -> Iterator[tuple[Job, Outcome]]:
        """Wait for one call to end."""
        if not self._seats:
            raise BackendError(f"no Ray worker could start: {self._why_no_worker}")
        owners = {call: seat for seat in self._seats for call in seat.calls}
        patience = None if any(seat.is_ready for seat in self._seats) else START_PATIENCE_S
        ended, _ = self._ray.wait(list(owners), timeout=patience)
        if not ended:
            raise BackendError(f"no Ray worker started within {START_PATIENCE_S // 60} minutes: is the cluster busy?")
        seat = owners[ended[0]]
        try:
            outcome = self._ray.get(ended[0])
        except self._ray.exceptions.RayError as error:
            yield from self._dismiss(seat, getattr(error, "cause", None) or error)
            return
        if job := seat.calls.pop(ended[0]):
            again = [RAN_TWICE] if job.stem in self._suspects else []
            yield job, replace(outcome, notes=[*outcome.notes, *again])

    def _dismiss(self, seat: _Seat, error: BaseException) -> Iterator[tuple[Job, Outcome]]:
        """A worker that never started is not replaced: the next would fare no better."""
        self._ray.kill(seat.actor)
        self._seats.remove(seat)
        if seat.is_ready:
            self._seats.append(self._hire(seat.share))
        else:
            self._why_no_worker = str(error)
        for job in filter(None, seat.calls.values()):
            if job.stem in self._suspects:
                yield job, Outcome("failed", error=DIED_TWICE)
            else:
                self._suspects.add(job.stem)
                self._retries.append(job)
