"""One sender's association, from its first request to its release."""

import logging
from collections import deque
from itertools import chain

from pydicom.uid import UID
from pynetdicom.pdu import A_RELEASE_RP

from runtime.service.dicom.instances import file_header, head_of, place_of
from runtime.service.dicom.wire import C_ECHO, C_STORE, BrokenAssociationError, Request, Wire
from runtime.service.intake import Intake
from runtime.service.metrics import Metrics
from runtime.service.refusals import RefusalError

SUCCESS, OUT_OF_RESOURCES, DOES_NOT_MATCH_CLASS, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xA900, 0xC000
_STATUSES = {"no_uid": DOES_NOT_MATCH_CLASS, "unreadable": CANNOT_UNDERSTAND}
log = logging.getLogger(__name__)


class Association:
    def __init__(self, wire: Wire, syntaxes: dict[int | None, UID], intake: Intake, metrics: Metrics) -> None:
        self._wire, self._syntaxes, self._intake, self._metrics = wire, syntaxes, intake, metrics
        self._latest_study = ""
        self._logged: set[str] = set()

    def serve(self) -> None:
        try:
            while request := self._wire.request():
                self._answer(request)
        except Exception:
            self._intake.broke_off(self._latest_study)
            raise
        self._wire.send(A_RELEASE_RP().encode())

    def _answer(self, request: Request) -> None:
        if request.context not in self._syntaxes:
            raise BrokenAssociationError
        if request.field == C_ECHO and not request.has_data_set:
            self._wire.respond(request, SUCCESS)
        elif request.field == C_STORE and request.has_data_set:
            with self._intake.expecting(self._latest_study):
                self._store(request, self._syntaxes[request.context])
        else:
            raise BrokenAssociationError

    def _store(self, request: Request, syntax: UID) -> None:
        pieces = self._wire.data_set()
        head = head_of(pieces)
        try:
            place = place_of(head, syntax)
            self._latest_study = place.study
            self._intake.add_instance(place, chain([file_header(request, syntax), head], pieces))
        except RefusalError as refusal:
            deque(pieces, maxlen=0)
            self._metrics.instances.labels(refusal.code).inc()
            if refusal.code not in self._logged:
                self._logged.add(refusal.code)
                log.warning("refused an instance: %s", refusal)
            self._wire.respond(request, _STATUSES.get(refusal.code, OUT_OF_RESOURCES), str(refusal))
        else:
            self._metrics.instances.labels("stored").inc()
            self._wire.respond(request, SUCCESS)
