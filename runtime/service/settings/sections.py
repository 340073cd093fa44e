"""The tables of the configuration file that name an address, each with the rule that keeps it safe."""

import ssl
from pathlib import Path
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PlainValidator, ValidationInfo, model_validator

from runtime.service.settings.addresses import Address, Caller, Peer, checked_title, is_loopback
from runtime.service.settings.tls import tls_context


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    if path == Path():
        raise ValueError("it needs a name")
    return (info.context or Path.cwd()) / path.expanduser()


LocalPath = Annotated[Path, AfterValidator(_beside_the_file)]
Positive = Annotated[float, Field(gt=0, le=1e7)]
Count = Annotated[int, Field(ge=1)]
DicomKind = Literal["dicom_seg", "dicom_sr", "dicom_preview", "rtstruct"]
USUAL_DICOM_KINDS: tuple[DicomKind, ...] = ("dicom_seg", "dicom_sr", "dicom_preview")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)


class Endpoint(Section):
    certificate: LocalPath | None = None
    key: LocalPath | None = None
    ca: LocalPath | None = None
    allow_unencrypted: bool = False

    def _demand_encryption(self, host: str, is_encrypted: bool, remedy: str) -> None:
        if not (is_encrypted or is_loopback(host) or self.allow_unencrypted):
            raise ValueError(
                f"{host} is not loopback, so patient data would cross the network without TLS: {remedy}, or waive "
                "TLS with allow_unencrypted = true (--allow-unencrypted for an address on the command line)"
            )

    def _tls(self, *, is_server: bool) -> ssl.SSLContext:
        return tls_context(is_server=is_server, certificate=self.certificate, key=self.key, ca=self.ca)


class Listener(Endpoint):
    listen: Annotated[Address, PlainValidator(Address.parse)]

    @model_validator(mode="after")
    def _check_encryption(self) -> Self:
        if (self.key or self.ca) and not self.certificate:
            raise ValueError("key and ca need a certificate")
        self._demand_encryption(self.listen.host, bool(self.certificate), "set certificate and key")
        return self

    def tls_context(self) -> ssl.SSLContext | None:
        return self._tls(is_server=True) if self.certificate else None


class Dicom(Listener):
    listen: Annotated[Address, PlainValidator(Address.parse)] = Address("127.0.0.1", 11112)
    ae_title: Annotated[str, AfterValidator(checked_title)] = "SLABSEG"
    callers: tuple[Annotated[Caller, PlainValidator(Caller.parse)], ...] = ()
    max_associations: Count = 32
    max_instance_mb: Positive = 4096
    idle_seconds: Positive = 60

    @model_validator(mode="after")
    def _check_callers(self) -> Self:
        if not self.callers and not is_loopback(self.listen.host):
            raise ValueError(
                f'{self.listen.host} is not loopback, so list who may call: callers = ["AET@IP"] (--caller)'
            )
        return self


class Http(Listener):
    listen: Annotated[Address, PlainValidator(Address.parse)] = Address("127.0.0.1", 8104)
    max_upload_mb: Positive = 4096
    max_uploads: Count = 8
    idle_seconds: Positive = 60


class Destination(Endpoint):
    """Either `dicom`, for C-STORE, or `dicomweb`. `authorization_variable` names an environment variable."""

    dicom: Annotated[Peer, PlainValidator(Peer.parse)] | None = None
    dicomweb: str | None = None
    tls: bool = False
    authorization_variable: str | None = None
    outputs: Annotated[tuple[DicomKind, ...], Field(min_length=1)] = USUAL_DICOM_KINDS

    @model_validator(mode="after")
    def _check_address(self) -> Self:
        if (self.dicom is None) == (self.dicomweb is None):
            raise ValueError('give either dicom = "AET@HOST:PORT" or dicomweb = "URL"')
        if self.dicom:
            if self.authorization_variable:
                raise ValueError("authorization_variable is for dicomweb")
            self._demand_encryption(self.dicom.address.host, self.is_encrypted, "set tls = true")
        else:
            url = urlsplit(self.name)
            if (
                url.scheme not in ("http", "https")
                or not url.hostname
                or url.port == 0
                or url.query
                or "@" in url.netloc
            ):
                raise ValueError("dicomweb is a URL such as https://pacs/dicom-web, with no login or query in it")
            self._demand_encryption(url.hostname, self.is_encrypted, "use https")
        if (self.tls or self.certificate or self.key or self.ca) and not self.is_encrypted:
            raise ValueError("certificate, key and ca need tls = true, or for dicomweb an https URL")
        return self

    @property
    def name(self) -> str:
        return str(self.dicom or self.dicomweb).rstrip("/")

    @property
    def is_encrypted(self) -> bool:
        return self.tls if self.dicom else self.name.lower().startswith("https:")

    def tls_context(self) -> ssl.SSLContext | None:
        return self._tls(is_server=False) if self.is_encrypted else None
