"""Network addresses and DICOM names, as people type them."""

import ipaddress
import re
import socket
from contextlib import suppress
from dataclasses import dataclass

from runtime.errors import SegmentationError

_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})")
_AE_TITLE = re.compile(r"[ -\[\]-~]{1,16}")


def checked_title(text: str) -> str:
    if not _AE_TITLE.fullmatch(text.strip()):
        raise ValueError(f"an AE title is 1 to 16 ASCII characters with no backslash, not {text!r}")
    return text.strip()


def is_loopback(host: str) -> bool:
    """Any other name counts as remote, since what it resolves to can change."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> "Address":
        found = _ADDRESS.fullmatch(str(text).strip())
        if not found or int(found[3]) > 65535:
            raise ValueError(f"an address is HOST:PORT, such as 127.0.0.1:11112 or [::1]:11112, not {text!r}")
        return cls(found[1] or found[2], int(found[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self) -> socket.socket:
        try:
            return socket.create_server(
                (self.host, self.port), family=socket.AF_INET6 if ":" in self.host else socket.AF_INET
            )
        except OSError as error:
            raise SegmentationError(f"cannot listen on {self}: {error.strerror}") from error


@dataclass(frozen=True)
class Peer:
    """A DICOM node to call."""

    title: str
    address: Address

    @classmethod
    def parse(cls, text: object) -> "Peer":
        title, at, address = str(text).rpartition("@")
        if not at:
            raise ValueError(f"a DICOM destination is AET@HOST:PORT, such as PACS@127.0.0.1:4242, not {text!r}")
        return cls(checked_title(title), Address.parse(address))

    def __str__(self) -> str:
        return f"{self.title}@{self.address}"


@dataclass(frozen=True)
class Caller:
    """A DICOM node that may call. Anyone can claim an AE title, so it comes with the addresses that may use it."""

    title: str
    network: ipaddress.IPv4Network | ipaddress.IPv6Network

    @classmethod
    def parse(cls, text: object) -> "Caller":
        title, _, network = str(text).rpartition("@")
        try:
            return cls(checked_title(title), ipaddress.ip_network(network.strip(), strict=False))
        except ValueError:
            raise ValueError(f"a caller is AET@IP, such as PACS@10.0.0.5 or PACS@10.0.0.0/24, not {text!r}") from None

    def may_be_at(self, host: str) -> bool:
        return ipaddress.ip_address(host) in self.network
