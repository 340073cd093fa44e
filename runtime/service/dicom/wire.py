"""DICOM messages on a socket, read piece by piece (PS3.8 section 9.3, and PS3.7 annex E).

pynetdicom's own server holds each instance in memory whole, and takes a packet of any length that its sender claims.
"""

import io
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from pydicom.filereader import data_element_generator

ASSOCIATE_RQ, DATA, RELEASE_RQ = 1, 4, 5
C_STORE, C_ECHO = 0x0001, 0x0030
MAX_PACKET_BYTES = 2**20

_MAX_COMMAND_BYTES = 2**14
_IS_COMMAND, _IS_LAST = 1, 2
_IS_RESPONSE, _NO_DATA_SET = 0x8000, 0x0101
# A packet's type and length. Then, for each of its fragments: the length, the presentation context and the flags.
_PACKET, _FRAGMENT = struct.Struct(">BxI"), struct.Struct(">IBB")
_SOP_CLASS, _FIELD, _MESSAGE_ID, _ANSWERED_ID = 0x0002, 0x0100, 0x0110, 0x0120
_DATA_SET_TYPE, _STATUS, _ERROR_COMMENT, _SOP_INSTANCE = 0x0800, 0x0900, 0x0902, 0x1000


class BrokenAssociationError(Exception):
    """The peer hung up, aborted, fell silent or broke the protocol."""


@dataclass(frozen=True, repr=False)
class Request:
    context: int
    elements: dict[int, bytes]

    @property
    def field(self) -> int:
        return int.from_bytes(self.elements.get(_FIELD, b""), "little")

    @property
    def has_data_set(self) -> bool:
        return self.elements.get(_DATA_SET_TYPE) != _short(_NO_DATA_SET)

    @property
    def sop_class(self) -> bytes:
        return self.elements.get(_SOP_CLASS, b"")

    @property
    def sop_instance(self) -> bytes:
        return self.elements.get(_SOP_INSTANCE, b"")


def padded(value: bytes, filler: bytes = b"\0") -> bytes:
    return value + filler * (len(value) % 2)


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._stream = connection, connection.makefile("rb", buffering=2**16)
        self._left_in_packet = 0

    def close(self) -> None:
        self._stream.close()

    def send(self, packet: bytes) -> None:
        self._connection.sendall(packet)

    def association_request(self) -> bytes:
        header = self._read(_PACKET.size)
        kind, length = _PACKET.unpack(header)
        if kind != ASSOCIATE_RQ or length > MAX_PACKET_BYTES:
            raise BrokenAssociationError
        return header + self._read(length)

    def request(self) -> Request | None:
        """None where the peer asks to release the association."""
        if not self._left_in_packet:
            kind, self._left_in_packet = _PACKET.unpack(self._read(_PACKET.size))
            if kind == RELEASE_RQ:
                self._read(4)
                return None
            if kind != DATA:
                raise BrokenAssociationError
        command = bytearray()
        for context, piece in self._fragments(_IS_COMMAND):  # noqa: B007
            command += piece
            if len(command) > _MAX_COMMAND_BYTES:
                raise BrokenAssociationError
        elements = data_element_generator(io.BytesIO(command), is_implicit_VR=True, is_little_endian=True)
        return Request(context, {int(element.tag): element.value or b"" for element in elements})

    def data_set(self) -> Iterator[bytes]:
        return (piece for _, piece in self._fragments(0))

    def respond(self, request: Request, status: int, comment: str = "") -> None:
        values = {
            _SOP_CLASS: padded(request.sop_class),
            _FIELD: _short(request.field | _IS_RESPONSE),
            _ANSWERED_ID: request.elements.get(_MESSAGE_ID, b""),
            _DATA_SET_TYPE: _short(_NO_DATA_SET),
            _STATUS: _short(status),
            _ERROR_COMMENT: padded(comment.encode()[:64], b" "),
            _SOP_INSTANCE: padded(request.sop_instance),
        }
        body = b"".join(_element(tag, value) for tag, value in values.items() if value)
        command = _element(0, struct.pack("<I", len(body))) + body
        fragment = _FRAGMENT.pack(len(command) + 2, request.context, _IS_COMMAND | _IS_LAST) + command
        self.send(_PACKET.pack(DATA, len(fragment)) + fragment)

    def _fragments(self, kind: int) -> Iterator[tuple[int, bytes]]:
        """Those of one command or one data set, each with its presentation context."""
        flags = 0
        while not flags & _IS_LAST:
            if not self._left_in_packet:
                packet_kind, self._left_in_packet = _PACKET.unpack(self._read(_PACKET.size))
                if packet_kind != DATA:
                    raise BrokenAssociationError
            length, context, flags = _FRAGMENT.unpack(self._read(_FRAGMENT.size))
            self._left_in_packet -= length + 4
            if self._left_in_packet < 0 or not 2 <= length <= MAX_PACKET_BYTES or flags & _IS_COMMAND != kind:
                raise BrokenAssociationError
            yield context, self._read(length - 2)

    def _read(self, count: int) -> bytes:
        with suppress(OSError):
            if hasattr(socket, "TCP_QUICKACK"):  # Many senders hold a packet's end until its start is acknowledged.
                self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            if len(data := self._stream.read(count)) == count:
                return data
        raise BrokenAssociationError


def _short(value: int) -> bytes:
    return value.to_bytes(2, "little")


def _element(tag: int, value: bytes) -> bytes:
    return struct.pack("<HHI", 0, tag, len(value)) + value
