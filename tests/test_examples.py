"""The examples, run as their readers would run them."""

import queue
import signal
import subprocess
import sys
from contextlib import contextmanager
from itertools import takewhile

import highdicom
import numpy as np
import pytest
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, SegmentationStorage
from pynetdicom import AE, evt

from runtime import Scan, read_scan
from runtime.sample import SAMPLE
from tests.archives import save_threshold_model
from tests.dicom_series import series_of
from tests.phantoms import phantom
from tests.processes import ROOT, process_options, run

LOOPBACK = "127.0.0.1"


def segment_sample(mask, *options):
    return run(sys.executable, ROOT / "examples" / "progress_and_cancel.py", SAMPLE, mask, *options, timeout=120)


def test_progress_rises_to_the_end(tmp_path):
    done = segment_sample(tmp_path / "mask.nii")
    assert done.returncode == 0, done.stderr
    shares = [int(line[:-1]) for line in done.stdout.splitlines()[:-1]]
    assert shares == sorted(shares)
    assert shares[0] < shares[-1] == 100
    assert read_scan(tmp_path / "mask.nii").voxels.any()


def test_a_cancelled_job_leaves_no_mask(tmp_path):
    done = segment_sample(tmp_path / "mask.nii", "--seconds", 0)
    assert (done.returncode, done.stderr) == (1, "cancelled\n")
    assert not list(tmp_path.iterdir())


@contextmanager
def receiver(*options):
    """Yields a function that sends slices and returns their statuses, the SEGs that come back, and what it prints."""
    replies, archive = queue.Queue(), AE()

    def keep(event):
        event.dataset.file_meta = event.file_meta
        replies.put(event.dataset)
        return 0

    def send(datasets):
        association = archive.associate(LOOPBACK, port)
        statuses = [association.send_c_store(dataset).Status for dataset in datasets]
        association.release()
        return statuses

    archive.add_supported_context(SegmentationStorage)
    archive.add_requested_context(CTImageStorage, ExplicitVRLittleEndian)
    server = archive.start_server((LOOPBACK, 0), block=False, evt_handlers=[(evt.EVT_C_STORE, keep)])
    ports = "--port", 0, "--reply-port", server.server_address[1]
    command = process_options(sys.executable, ROOT / "examples" / "dicom_receiver.py", *ports, *options)
    with subprocess.Popen(**command, stdout=subprocess.PIPE) as process:
        try:
            port = int(process.stdout.readline().split()[-1])
            yield send, replies, process.stdout
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 0
        finally:
            process.kill()
            archive.shutdown()


def mask_in(seg, series):
    uids = [dataset.SOPInstanceUID for dataset in series]
    reader = highdicom.seg.Segmentation.from_dataset(seg)
    options = {"ignore_spatial_locations": True, "assert_missing_frames_are_empty": True}
    return reader.get_pixels_by_source_instance(uids, **options)[..., 0] > 0


def test_the_receiver_answers_a_whole_series_and_not_a_broken_one(tmp_path):
    scan = phantom((9, 20, 24))
    series = series_of(scan, SliceThickness=scan.spacing[2])
    with receiver("--model", save_threshold_model(tmp_path / "bright.slabseg")) as (send, replies, printed):
        assert send([series[0], series[0]]) == [0, 0xC000]
        assert send([series[0], series[2]]) == [0, 0]
        assert send([series[z] for z in np.random.default_rng(0).permutation(9)]) == [0] * 9
        np.testing.assert_array_equal(mask_in(replies.get(timeout=60), series), scan.voxels > 50)
        lines = list(takewhile(lambda line: not line.startswith("sent a SEG"), printed))
    assert sum(line.startswith("no SEG was sent") for line in lines) == 2
    assert replies.empty()


@pytest.fixture
def liver_case(shared):
    """Every fourth slice of a CT, which is enough for the model, and its label."""
    ct, label = (read_scan(shared / "data/liver" / part / "ircad_17.nii.gz") for part in ("imagesTs", "labelsTs"))
    return Scan(ct.voxels[::4].astype(np.int16), ct.affine * (1, 1, 4, 1)), label.voxels[::4] > 0


def test_the_receiver_finds_a_liver(liver_case):
    scan, label = liver_case
    series = series_of(scan, SliceThickness=round(scan.spacing[2], 4))
    with receiver() as (send, replies, _):
        assert not any(send(series))
        mask = mask_in(replies.get(timeout=60), series)
    assert 2 * (mask & label).sum() / (mask.sum() + label.sum()) > 0.7
