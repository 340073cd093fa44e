"""The object that applications embed."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from runtime.backends.base import Backend
from runtime.errors import ModalityError, ModelError, ScanError, SegmentationError
from runtime.model.file import Model
from runtime.model.spec import CleanUp
from runtime.pipeline.channels import aligned, channel_sources
from runtime.pipeline.finish import refuse_implausible
from runtime.pipeline.merge import choose_labels, merge, place_labels
from runtime.pipeline.run import segment_scan
from runtime.pipeline.schedule import Flag, Progress, Timings
from runtime.pipeline.suitability import check_suitable
from runtime.pipeline.turns import Turns
from runtime.readers import read_scan
from runtime.result import Result
from runtime.scan import Scan
from runtime.stream import Stream
from runtime.support.files import PathLike
from runtime.support.memory import release_freed_memory

SliceRange = slice | range | tuple[int | None, int | None]


class Segmenter:
    """One or more models on a backend, ready when the constructor returns.

    A model is a shipped one's name or a `.slabseg` file. A `backend` or `device` that you name runs or raises.
    Threads may share one Segmenter: they read their scans at once, and take turns on the network.
    `labels` gives each label's value in the masks.
    """

    def __init__(
        self,
        model: PathLike | Model | Sequence[PathLike | Model],
        *,
        backend: str = "auto",
        device: str = "auto",
        threads: int | None = None,
        precision: str = "auto",
    ) -> None:
        self.models = load_models(model)
        self.model = self.models[0]
        self._places = place_labels([model.spec for model in self.models])
        self.labels = {
            names[label]: value + offset
            for model, (offset, names) in zip(self.models, self._places, strict=True)
            for label, value in zip(model.spec.labels, model.spec.values, strict=True)
        }
        self._threads = threads
        self._turns = Turns(self.models, backend=backend, device=device, threads=threads, precision=precision)
        self.backend, self.device = self._turns.backends[0].name, self._turns.backends[0].device

    def segment(
        self,
        source: Any,
        *,
        labels: Iterable[str] | None = None,
        slices: SliceRange | None = None,
        probabilities: bool = False,
        clean_up: bool = True,
        skip_empty: bool = True,
        accept_implausible: bool = False,
        progress: Progress | None = None,
        cancel: Flag | None = None,
    ) -> Result:
        """Segment anything that `read_scan` takes or, for a model with several channels, a dict or list of such.

        `labels` limits the work to the models that hold them, and `slices` to `scan.voxels[start:stop]`.
        Without `clean_up` the mask is the network's own, for every slice. `progress` is called with the share done
        after each slab. Once `cancel.is_set()`, the job raises `CancelledError` before its next slab.
        A mask that is unlike a model's right ones raises `ImplausibleError`, or is returned marked if you accept it.
        """
        timings, chosen = Timings(), choose_labels(self._places, labels)
        with timings.stage("total"), _refusing_without_memory():
            with timings.stage("read"):
                scans = self._read(source, [self.models[number] for number in chosen])
            wanted, parts = _checked_range(slices, len(scans[0].voxels)), []
            with self._turns.take(cancel) as backends:
                for done, (number, names) in enumerate(chosen.items()):
                    model = self.models[number]
                    part = segment_scan(
                        scans[0],
                        model.spec if clean_up else replace(model.spec, clean_up=CleanUp()),
                        backends[number],
                        others=scans[1:],
                        labels=names,
                        model_sha256=model.sha256,
                        slices=wanted,
                        probabilities=probabilities,
                        skip_empty=skip_empty and clean_up,
                        timings=timings,
                        progress=_as_part(progress, done=done, count=len(chosen)),
                        cancel=cancel,
                    )
                    parts.append((self._places[number], part))
            result = Result.of(merge(parts))
            release_freed_memory()
        return result if accept_implausible else refuse_implausible(result)

    def labels_for(self, scan: Scan) -> list[str]:
        """The labels of all models but those for another modality. A scan with other faults is refused."""
        labels: list[str] = []
        for model, place in zip(self.models, self._places, strict=True):
            with suppress(ModalityError):
                check_suitable(scan, model.spec)
                labels += place.names.values()
        return labels

    def stream(self, *, slice_mm: float | None = None, starts_at_end: bool = False, hold: int = 64) -> Stream:
        """Segment a series while its slices arrive.

        `slice_mm` is the distance between slices, where their headers lack it or are wrong. With
        `starts_at_end`, the first slice pushed is promised to be an end of the series. Up to `hold`
        slices may wait for late ones.
        """
        if len(self.models) > 1:
            raise ModelError("a stream runs one model")
        return Stream(self.model, self._turn_on_the_only_backend, slice_mm, starts_at_end, hold)

    def close(self) -> None:
        """Wait for the running job, then release the backends' memory and threads."""
        self._turns.close()

    def __enter__(self) -> "Segmenter":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _turn_on_the_only_backend(self) -> Iterator[Backend]:
        with self._turns.take() as (backend,):
            yield backend

    def _read(self, source: Any, models: Sequence[Model]) -> list[Scan]:
        spec = models[0].spec
        scans = [read_scan(channel, threads=self._threads) for channel in channel_sources(source, spec)]
        for model in models:
            for channel, scan in enumerate(scans):
                check_suitable(scan, model.spec, channel)
        return aligned(scans, spec)


def load_models(sources: PathLike | Model | Sequence[PathLike | Model]) -> tuple[Model, ...]:
    """A model that is named twice runs once."""
    listed: Sequence[Any] = sources if isinstance(sources, list | tuple) else [sources]
    loaded = [source if isinstance(source, Model) else Model.load(source) for source in listed]
    models = tuple({model.sha256: model for model in loaded}.values())
    if not models:
        raise ModelError("no model was named")
    channels = {model.spec.channel_names for model in models}
    if len(channels) > 1 and max(map(len, channels)) > 1:
        raise ModelError("these models take different channels, so they cannot share one read")
    return models


def _as_part(progress: Progress | None, *, done: int, count: int) -> Progress | None:
    return None if progress is None else lambda share: progress((done + share) / count)


@contextmanager
def _refusing_without_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise SegmentationError("there is not enough memory to segment this scan") from error


def _checked_range(slices: SliceRange | None, count: int) -> range:
    if slices is None:
        return range(count)
    try:
        bounds = slices if isinstance(slices, slice | range) else slice(slices[0], slices[1], *slices[2:])
        start = 0 if bounds.start is None else operator.index(bounds.start)
        stop = count if bounds.stop is None else operator.index(bounds.stop)
    except (TypeError, IndexError) as error:
        raise ScanError(f"slices must be (start, stop), a slice or a range, not {slices!r}") from error
    wanted = range(start + count * (start < 0), stop + count * (stop < 0))
    if bounds.step not in (None, 1) or not 0 <= wanted.start < wanted.stop <= count:
        raise ScanError(f"slices {start}:{stop} are not a run of neighbours within this scan's 0:{count}")
    return wanted
