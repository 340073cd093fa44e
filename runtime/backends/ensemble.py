"""A backend for an imported model, which may have a network for each of several parts and folds."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from runtime.backends import open_backend
from runtime.backends.base import Backend
from runtime.backends.network import Network
from runtime.model.file import Model
from runtime.model.imported import ImportedNetwork


def open_model(
    model: Model, backend: str = "auto", device: str = "auto", threads: int | None = None, *, precision: str = "auto"
) -> Backend:
    """`open_backend` for a whole model, ours or imported."""
    first = open_backend(model.networks[0] if model.networks else model, backend, device, threads, precision=precision)
    if not model.networks:
        return first
    alike = partial(open_backend, backend=first.name, device=first.device, threads=threads, precision=precision)
    with ExitStack() as on_failure:
        on_failure.callback(first.close)
        ensemble = Ensemble(model.networks, first, alike, threads)
        on_failure.callback(ensemble.close)
        # A GPU's engines take minutes to build and may fail, which no scan should wait for.
        ensemble.select(range(model.networks[0].part.folds if first.device == "cpu" else len(model.networks)))
        on_failure.pop_all()
    return ensemble


class Ensemble(Backend):
    """Holds one part's networks at a time on a CPU, where memory is dearer than opening them again from the cache."""

    def __init__(
        self,
        networks: Sequence[ImportedNetwork],
        first: Backend,
        open_another: Callable[[Network], Backend],
        threads: int | None,
    ) -> None:
        super().__init__(first.name, first.device, first.precision, first.lanes, first.max_plane)
        self.networks, self.threads, self.warnings = networks, threads, first.warnings
        self.heads = [network.head() for network in networks]
        self._open_another, self._opened = open_another, {0: first}

    def select(self, numbers: Sequence[int]) -> list[Backend]:
        """A backend for each of these networks. Those given out before may be closed."""
        if self.device == "cpu":
            self._close_all_but(numbers)
        for number in numbers:
            if number not in self._opened:
                self._opened[number] = self._open_another(self.networks[number])
        return [self._opened[number] for number in numbers]

    def close(self) -> None:
        self._close_all_but(())
        super().close()

    def _close_all_but(self, numbers: Sequence[int]) -> None:
        if 0 not in numbers:
            self.lanes.clear()
        for number in self._opened.keys() - set(numbers):
            self._opened.pop(number).close()
