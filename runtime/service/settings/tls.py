"""TLS for listeners and for destinations. Python's defaults allow nothing older than TLS 1.2."""

import ssl
from pathlib import Path

from runtime.errors import SegmentationError


def tls_context(*, is_server: bool, certificate: Path | None, key: Path | None, ca: Path | None) -> ssl.SSLContext:
    """A server with a `ca` demands a certificate of each client. A client without one trusts the system's."""
    purpose = ssl.Purpose.CLIENT_AUTH if is_server else ssl.Purpose.SERVER_AUTH
    try:
        context = ssl.create_default_context(purpose, cafile=ca)
        if certificate:
            context.load_cert_chain(certificate, key, password="")  # OpenSSL would otherwise wait at a prompt.
    except OSError as error:
        files = ", ".join(str(path) for path in (certificate, key, ca) if path)
        raise SegmentationError(f"TLS needs PEM files with no password, and cannot use {files}: {error}") from error
    if ca:
        context.verify_mode = ssl.CERT_REQUIRED
    return context
