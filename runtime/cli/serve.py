"""`slabseg serve`."""

import argparse
from pathlib import Path
from typing import Any

from runtime.errors import SegmentationError
from runtime.support.command import MODEL_HELP, Commands, add_backend_options, backend_options, positive_number


def add_command(commands: Commands) -> None:
    serve = commands.add_parser("serve", help="take studies from a PACS and scans over HTTP, and send the results back")
    serve.set_defaults(action=_serve)
    serve.add_argument("--config", type=Path, metavar="FILE.toml", help="settings, which these options override")
    serve.add_argument("--model", action="extend", nargs="+", metavar="M", help=f"{MODEL_HELP} (default: all shipped)")
    serve.add_argument("--spool", type=Path, metavar="FOLDER", help="holds scans and results until they are deleted")
    serve.add_argument("--dicom", metavar="HOST:PORT", help="where SLABSEG listens (default: 127.0.0.1:11112)")
    serve.add_argument("--http", metavar="HOST:PORT", help="for the page and the API (default: 127.0.0.1:8104)")
    serve.add_argument("--send-to", action="append", metavar="AET@HOST:PORT", help="a PACS, or a DICOMweb URL")
    serve.add_argument(
        "--settle", type=positive_number, metavar="SECONDS", help="the silence that completes a study (default: 30)"
    )
    serve.add_argument("--caller", action="append", metavar="AET@IP", help="a DICOM node that may send studies")
    serve.add_argument(
        "--allow-unencrypted", action="store_true", help="waive TLS for the addresses given with these options"
    )
    add_backend_options(serve)
    serve.set_defaults(backend=None, device=None, precision=None)


def _serve(arguments: argparse.Namespace) -> None:
    try:
        from runtime.service.run import serve
        from runtime.service.settings.config import load_config
    except ModuleNotFoundError as error:
        raise SegmentationError(f"serve needs slabseg's [serve] extra: {error}") from error
    serve(load_config(arguments.config, _options(arguments)))


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given, in the layout of the configuration file."""
    from runtime.model.file import Model

    def endpoint(key: str, address: str | None) -> dict[str, Any]:
        return _given({key: address, "allow_unencrypted": address and arguments.allow_unencrypted})

    models = [name if name in Model.shipped() else str(Path(name).absolute()) for name in arguments.model or ()]
    options = {
        "models": models,
        "spool": arguments.spool and arguments.spool.absolute(),
        "settle_seconds": arguments.settle,
        "dicom": endpoint("listen", arguments.dicom) | _given({"callers": arguments.caller}),
        "http": endpoint("listen", arguments.http),
        "destination": [endpoint("dicomweb" if "://" in to else "dicom", to) for to in arguments.send_to or ()],
    }
    return _given(options | backend_options(arguments))


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}
