"""The parts that the DICOM node and the HTTP interface share."""

import threading

from runtime.service.delivery.courier import Courier
from runtime.service.intake import Intake
from runtime.service.jobs import ServedModel
from runtime.service.ledger import Ledger
from runtime.service.metrics import Metrics
from runtime.service.refusals import RefusalError
from runtime.service.retention import Janitor
from runtime.service.settings.config import Config
from runtime.service.spool import Spool
from runtime.service.store import Store
from runtime.service.work.dispatcher import Dispatcher


class Core:
    """It takes over the spool, and picks up where the last run left off. It starts no thread."""

    def __init__(self, config: Config) -> None:
        self.config, self.spool, self.stopping = config, Spool(config.spool), threading.Event()
        self.spool.create()
        self.store = Store(self.spool.database)
        self.metrics = Metrics(self.store, self.spool)
        self.ledger = Ledger(self.store, self.spool, has_destinations=bool(config.destinations))
        self.janitor = Janitor(config, self.spool, self.ledger)
        self.janitor.recover()
        self.intake = Intake(config, self.spool, self.ledger)
        self.couriers = [Courier(each, config, self.spool, self.ledger, self.metrics) for each in config.destinations]
        self.dispatchers: list[Dispatcher] = []
        self.models: dict[str, ServedModel] = {}

    def start_workers(self) -> None:
        """Returns once they have loaded the models."""
        for _ in range(self.config.workers):
            self.dispatchers.append(Dispatcher(self.config, self.intake, self.ledger, self.metrics, self.stopping))
        for dispatcher in self.dispatchers:
            self.models = {model.name: model for model in dispatcher.worker.wait_until_ready()}

    def health(self) -> str:
        try:
            self.intake.check_disk()
            self.intake.check_queue()
        except RefusalError as refusal:
            return refusal.code
        return "ok" if any(dispatcher.has_worker for dispatcher in self.dispatchers) else "no_worker"

    def close(self) -> None:
        for dispatcher in self.dispatchers:
            dispatcher.worker.kill()
        self.store.close()
