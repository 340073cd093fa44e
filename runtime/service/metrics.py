"""Counts for Prometheus. Their labels are states, codes, models and destinations, never anything from a scan."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from runtime.service.spool import Spool
from runtime.service.store import Store


class Metrics(Collector):
    def __init__(self, store: Store, spool: Spool) -> None:
        self._store, self._spool = store, spool
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.associations = self._counter("associations", "DICOM connections, by how they ended", "outcome")
        self.instances = self._counter("instances", "DICOM instances: stored, or why not", "outcome")
        self.runs = self._counter("runs", "Runs of a model, by outcome", "model", "outcome")
        self.deliveries = self._counter("deliveries", "Attempts to send a result", "destination", "outcome")
        self.worker_deaths = self._counter("worker_deaths", "Worker processes that died or had to be killed")
        self.run_seconds = Histogram(
            "slabseg_run_seconds",
            "How long a job ran, not counting any head start while its study settled",
            ["model"],
            buckets=(0.5, 1, 2, 5, 10, 30, 60, 300, 1800),
            registry=self.registry,
        )

    def collect(self) -> Iterator[GaugeMetricFamily]:
        jobs = GaugeMetricFamily("slabseg_jobs", "Jobs in the spool, by state", labels=["state"])
        for state, count in self._store.counts().items():
            jobs.add_metric([state], count)
        yield jobs
        yield GaugeMetricFamily("slabseg_spool_free_bytes", "Free space for the spool", value=self._spool.free_bytes())

    def _counter(self, name: str, about: str, *labels: str) -> Counter:
        return Counter(f"slabseg_{name}", about, labels, registry=self.registry)
