import os
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.processes import need

with suppress(ImportError):  # The GPU tests run without it.
    from hypothesis import settings

    settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
    settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The folder of real scans, which SLABSEG_TEST_DATA names."""
    folder = Path(os.environ.get("SLABSEG_TEST_DATA", Path(__file__).parents[2] / "shared"))
    need((folder / "data").is_dir(), f"the real scans in {folder}; set SLABSEG_TEST_DATA")
    return folder.resolve()


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLABSEG_CACHE", folder)
        yield Path(folder)
