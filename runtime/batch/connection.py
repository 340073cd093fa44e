"""Joins or starts a Ray cluster, without Ray contacting anything else."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest.mock import patch
from urllib.parse import urlsplit

from runtime.errors import BackendError
from runtime.support.optional import require

CONNECT_TIMEOUT_S = 20
DASHBOARD_STARTER = "ray._private.services.start_api_server"


@contextmanager
def connected_ray(address: str) -> Iterator[ModuleType]:
    """`address` is HOST:PORT, `auto` for this machine's running cluster, or `local` to start one for the block."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # On any system, this makes "this machine" mean loopback, not the address that routes to 8.8.8.8.
    # A cluster that is already running keeps its own addresses.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray = require("ray", "ray")
    try:
        # Ray would go on trying a dead address for minutes.
        if (head := urlsplit(f"//{address}")).port:
            socket.create_connection((head.hostname, head.port), CONNECT_TIMEOUT_S).close()
        # Even with the dashboard and the usage reports off, Ray starts the dashboard's process, which asks three
        # clouds' metadata servers where it is. No option stops that. Ray runs on when it gets no such process.
        with patch(DASHBOARD_STARTER, return_value=(None, None)):
            ray.init(address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise BackendError(f"cannot use the Ray cluster {address!r}: {error}") from error
    try:
        yield ray
    finally:
        ray.shutdown()
