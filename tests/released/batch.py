"""The stored batch folder, set down in a new place."""

import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import closing

from tests.released import FOLDER

# By the start of an output's name: the scan, its series' key and identity, and the files that it was read from.
SCANS = {
    "a_nii_gz": ("scans/a.nii.gz", "\x00", ["scans/a.nii.gz", "scans/a.nii.gz"]),
    "b": (
        "scans/b",
        "056764\x00056764d6cff1da63c50d0230557d2606df29c35f60316fc8a93fe3e3bd3b2ffd",
        [
            "scans/b/IM0.dcm",
            "scans/b/IM1.dcm",
            "scans/b/IM2.dcm",
            "scans/b/IM3.dcm",
            "scans/b/IM4.dcm",
            "scans/b/IM5.dcm",
        ],
    ),
}


def unpack_batch(folder):
    """Leaves `scans`, `masks` and `threshold.slabseg` in `folder`, as if release 0.1.0 had just run there.

    Its names and fingerprints hold absolute paths and change times, which no archive can keep. They are worked out
    again by its rules, and those are first shown to give the stored values.
    """
    shutil.unpack_archive(FOLDER / "batch-1.zip", folder)
    stored = json.loads((folder / "states.json").read_text())
    old_root, old_states = stored["root"], stored["size_mtime_ctime"]
    for name, (_, modified, _) in old_states.items():
        os.utime(folder / name, ns=(modified, modified))
    model = hashlib.sha256((folder / "threshold.slabseg").read_bytes()).hexdigest()
    table = (folder / "masks/volumes.csv").read_bytes().decode()
    with closing(sqlite3.connect(folder / "masks/.slabseg-batch/journal.sqlite")) as journal, journal:
        for stem, fingerprint in journal.execute("SELECT stem, fingerprint FROM scans ORDER BY stem").fetchall():
            scan, series, files = SCANS[stem.split(".")[0]]
            assert _digest(f"{old_root}/{scan}", series) in stem
            assert fingerprint == _fingerprint(model, [(f"{old_root}/{name}", old_states[name]) for name in files])
            moved = stem.replace(stem.split(".")[1], _digest(folder / scan, series))
            now = _fingerprint(model, [(str(folder / name), _state(folder / name)) for name in files])
            journal.execute("UPDATE scans SET stem = ?, fingerprint = ? WHERE stem = ?", (moved, now, stem))
            for output in list(folder.glob(f"masks/{stem}.*")):
                output.rename(output.with_name(output.name.replace(stem, moved)))
            table = table.replace(stem, moved)
    (folder / "masks/volumes.csv").write_bytes(table.encode())
    return folder


def _digest(path, series):
    return hashlib.sha256(os.fsencode(f"{path}\0{series}")).hexdigest()[:16]


def _fingerprint(model, states):
    return hashlib.sha256(json.dumps([model, states]).encode()).hexdigest()


def _state(path):
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
