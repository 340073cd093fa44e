"""The two ways to store a file in a PACS: C-STORE, and DICOMweb's STOW-RS."""

import os
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Protocol

import httpx
from pydicom import dcmread
from pydicom.filereader import read_file_meta_info
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.status import code_to_category

from runtime.errors import SegmentationError
from runtime.service.settings.addresses import Peer
from runtime.service.settings.sections import Destination

CONNECT_SECONDS, ANSWER_SECONDS = 10, 120
_ALREADY_STORED = 0x0111
_FAILED_INSTANCES = "00081198"


class UnreachableError(Exception):
    """The destination takes nothing at present. The message holds nothing that the destination wrote."""


class NotStoredError(Exception):
    """The destination did not take this file, but may take others."""


class Sender(Protocol):
    def connect(self, files: Sequence[Path]) -> AbstractContextManager[Callable[[Path], None]]:
        """Gives a function that stores one of the files."""


def sender_for(destination: Destination, own_title: str) -> Sender:
    return DicomSender(destination, destination.dicom, own_title) if destination.dicom else WebSender(destination)


class DicomSender:
    def __init__(self, destination: Destination, peer: Peer, own_title: str) -> None:
        self._peer, self._own_title, self._tls = peer, own_title, destination.tls_context()

    @contextmanager
    def connect(self, files: Sequence[Path]) -> Iterator[Callable[[Path], None]]:
        entity, address = AE(self._own_title), self._peer.address
        entity.connection_timeout = entity.acse_timeout = CONNECT_SECONDS
        entity.dimse_timeout = entity.network_timeout = ANSWER_SECONDS
        for meta in map(read_file_meta_info, files):
            for syntax in dict.fromkeys((meta.TransferSyntaxUID, ExplicitVRLittleEndian, ImplicitVRLittleEndian)):
                entity.add_requested_context(meta.MediaStorageSOPClassUID, syntax)
        try:
            association = entity.associate(
                address.host,
                address.port,
                ae_title=self._peer.title,
                tls_args=(self._tls, address.host) if self._tls else None,
                evt_handlers=[(evt.EVT_CONN_OPEN, steady_connection)],
            )
        except OSError as error:
            raise UnreachableError(f"no connection ({error.strerror})") from error
        if association.rejected_contexts and not association.accepted_contexts:
            raise NotStoredError("the destination does not take this kind of object")
        if not association.is_established:
            failure = "no connection, or its certificate is not trusted" if self._tls else "no connection"
            raise UnreachableError("the association was rejected" if association.is_rejected else failure)
        try:
            yield lambda path: _c_store(association, path)
        finally:
            association.release()


def steady_connection(event: evt.Event) -> None:
    """Mends two ways in which pynetdicom hangs, once its connection is open."""
    association: Any = event.assoc
    connection, take_message = association.dul.socket.socket, association.dimse.get_msg
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # It would wait for ever on a peer that stops reading.
    connection.settimeout(ANSWER_SECONDS)
    # On a busy machine its own thread, which polls for requests, can swallow the answer that a sender waits for.
    association.dimse.get_msg = lambda block=False: take_message(block) if block else (None, None)


def _c_store(association: Association, path: Path) -> None:
    try:
        status = association.send_c_store(dcmread(path)).get("Status")
    except ValueError as error:
        raise NotStoredError("the destination does not take this kind of object") from error
    except RuntimeError:  # The association has ended.
        status = None
    if status is None:
        raise NotStoredError("the destination broke off")
    if status != _ALREADY_STORED and code_to_category(status) not in ("Success", "Warning"):
        raise NotStoredError(f"the destination answered with status 0x{status:04X}")


class WebSender:
    def __init__(self, destination: Destination) -> None:
        self._url, self._tls = f"{destination.name}/studies", destination.tls_context()
        self._headers = {"Accept": "application/dicom+json"}
        if variable := destination.authorization_variable:
            if not (value := os.environ.get(variable, "").strip()):
                raise SegmentationError(f"the environment variable {variable}, for {destination.name}, is not set")
            self._headers["Authorization"] = value

    @contextmanager
    def connect(self, files: Sequence[Path]) -> Iterator[Callable[[Path], None]]:
        # Neither a proxy from the environment nor a redirect may take patient data anywhere else.
        with httpx.Client(
            headers=self._headers,
            verify=self._tls or True,
            timeout=httpx.Timeout(ANSWER_SECONDS, connect=CONNECT_SECONDS),
            trust_env=False,
            follow_redirects=False,
        ) as client:
            yield lambda path: self._post(client, path)

    def _post(self, client: httpx.Client, path: Path) -> None:
        boundary = secrets.token_hex(16)
        opening, ending = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n", f"\r\n--{boundary}--\r\n"
        try:
            reply = client.post(
                self._url,
                content=opening.encode() + path.read_bytes() + ending.encode(),
                headers={"Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'},
            )
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise UnreachableError(f"no connection ({error})") from error
        except httpx.HTTPError as error:
            raise NotStoredError(f"the destination broke off ({type(error).__name__})") from error
        if reply.status_code not in (200, 202):
            raise NotStoredError(f"the destination answered with HTTP {reply.status_code}")
        if not _confirms_storage(reply):
            raise NotStoredError("the destination's answer does not confirm that it stored the result")


def _confirms_storage(reply: httpx.Response) -> bool:
    """A 202 may hide a failure, and a login page comes with a 200."""
    if not reply.content:
        return reply.status_code == 200
    try:
        return not reply.json().get(_FAILED_INSTANCES, {}).get("Value")
    except (ValueError, AttributeError):
        return reply.status_code == 200 and "dicom" in reply.headers.get("Content-Type", "")
