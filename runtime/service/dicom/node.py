"""The DICOM listener. Each connection has a thread, and their number is bounded."""

import logging
import socket
import threading
from contextlib import ExitStack, closing, suppress

from pynetdicom.pdu import A_ABORT_RQ

from runtime.service.dicom.association import Association
from runtime.service.dicom.negotiation import TOO_MANY, acceptance, decode_request, rejection
from runtime.service.dicom.wire import Wire
from runtime.service.intake import Intake
from runtime.service.metrics import Metrics
from runtime.service.settings.addresses import Address
from runtime.service.settings.sections import Dicom

# Connections beyond the associations, to be told in DICOM's own words why they are turned away.
_SPARE_CONNECTIONS = 32
_GREETING_SECONDS = 10
log = logging.getLogger(__name__)


class Node:
    def __init__(self, settings: Dicom, intake: Intake, metrics: Metrics) -> None:
        self._settings, self._intake, self._metrics = settings, intake, metrics
        self._tls = settings.tls_context()
        self._associations = threading.Semaphore(settings.max_associations)
        self._connections = threading.Semaphore(settings.max_associations + _SPARE_CONNECTIONS)
        # Hosts that are not listed cannot use up the connections of those that are.
        self._strangers = threading.Semaphore(_SPARE_CONNECTIONS)
        self._listener = settings.listen.listen()
        self._listener.settimeout(0.2)
        self.address = Address(settings.listen.host, self._listener.getsockname()[1])

    def close(self) -> None:
        self._listener.close()

    def accept_next(self) -> None:
        try:
            connection, (host, *_) = self._listener.accept()
        except (TimeoutError, ConnectionError):
            return
        callers = self._settings.callers
        is_stranger = callers and not any(caller.may_be_at(host) for caller in callers)
        places = self._strangers if is_stranger else self._connections
        if places.acquire(blocking=False):
            threading.Thread(target=self._attend, args=(connection, host, places), daemon=True).start()
        else:
            connection.close()
            self._metrics.associations.labels(TOO_MANY.name).inc()

    def _attend(self, connection: socket.socket, host: str, places: threading.Semaphore) -> None:
        with ExitStack() as undo:
            undo.callback(places.release)
            undo.enter_context(connection)
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                connection.settimeout(min(_GREETING_SECONDS, self._settings.idle_seconds))
                if self._tls:
                    connection = undo.enter_context(self._tls.wrap_socket(connection, server_side=True))
                outcome = self._converse(connection, undo.enter_context(closing(Wire(connection))), host)
            except Exception as error:  # Whatever a parser raises. Its words may quote the sender's bytes.
                log.info("a connection from %s broke off (%s)", host, type(error).__name__)
                outcome = "aborted"
                with suppress(OSError):
                    connection.sendall(_abort())
            self._metrics.associations.labels(outcome).inc()

    def _converse(self, connection: socket.socket, wire: Wire, host: str) -> str:
        request = decode_request(wire.association_request())
        refusal = rejection(request, host, self._settings)
        if refusal or not self._associations.acquire(blocking=False):
            refusal = refusal or TOO_MANY
            log.warning("rejected %a at %s: %s", request.calling_ae_title, host, refusal.name)
            wire.send(refusal.encode())
            return refusal.name
        try:
            reply, syntaxes = acceptance(request)
            wire.send(reply)
            connection.settimeout(self._settings.idle_seconds)
            Association(wire, syntaxes, self._intake, self._metrics).serve()
        finally:
            self._associations.release()
        return "released"


def _abort() -> bytes:
    packet = A_ABORT_RQ()
    packet.source, packet.reason_diagnostic = 2, 0
    return packet.encode()
