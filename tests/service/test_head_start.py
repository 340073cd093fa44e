"""Working ahead on a study that has not settled. The worker runs in this process."""

import io
import threading
from unittest import mock

import numpy as np
import pytest
from pydicom import dcmread

from runtime.service.intake import Place
from runtime.service.jobs import State
from runtime.service.work import worker as worker_module
from tests.dicom_series import series_of
from tests.service.harness import eventually
from tests.service.studies import SCAN, mask_in


def receive(core, datasets):
    for dataset in datasets:
        dataset.save_as(content := io.BytesIO(), enforce_file_format=True)
        core.intake.add_instance(Place("study", "series", str(dataset.InstanceNumber)), [content.getvalue()])


@pytest.mark.parametrize(("slices_in_time", "reads"), [(9, 1), (5, 2)])
def test_an_early_result_is_used_only_if_nothing_more_arrives(make_core, model, monkeypatch, slices_in_time, reads):
    core, series = make_core(models=[str(model)], settle_seconds=0.01), series_of(SCAN)
    worker = worker_module.Worker(core.config)
    monkeypatch.setattr(worker_module, "read_scan", read := mock.Mock(wraps=worker_module.read_scan))

    def run(job):
        core.ledger.finish(job, worker.process(job, threading.Event()))

    receive(core, series[:slices_in_time])
    run(core.ledger.claim_early(eventually(core.intake.next_paused)))
    assert (read.call_count, core.intake.next_paused()) == (1, None)
    assert [job.state for job in core.store.of_study("study")] == [State.RECEIVING]

    receive(core, series[slices_in_time:])
    assert core.intake.has_resumed("study") == (reads == 2)
    run(eventually(lambda: core.intake.settle() or core.ledger.claim()))
    run(core.ledger.claim())
    (job,) = core.store.of_study("study")
    assert (job.state, job.replaces, read.call_count) == (State.DONE, None, reads)
    np.testing.assert_array_equal(mask_in(dcmread(core.spool.output(job, "dicom_seg")), series), SCAN.voxels > 50)
