"""From end to end, with Orthanc as the PACS."""

import json
import random
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from runtime import Scan, read_scan
from runtime.model.file import Model
from runtime.service.settings.config import load_config
from tests.dicom_series import noise_scan, save_series, series_of
from tests.processes import ROOT, need, run
from tests.service.harness import FREE_PORTS, Archive, Service, eventually, send
from tests.service.isolated import is_inside
from tests.service.orthanc import DICOMWEB_PLUGIN, Orthanc
from tests.service.studies import RESULT_KINDS, SCAN, Study, assert_results_of, dose_report, mask_in

MODALITIES = {"slabseg": ["SLABSEG", "127.0.0.1", 11112]}
# Each kill falls at a random moment after a study has been seen in this state.
KILLED_WHILE = ("receiving", "running", "sending", "sending")


def blocks(language):
    page = (ROOT / "docs/service.md").read_text(encoding="utf-8")
    return [textwrap.dedent(block) for block in re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)]


def test_the_manuals_configurations_are_valid(tmp_path):
    assert len(blocks("toml")) == 3
    for text in blocks("toml"):
        (tmp_path / "slabseg.toml").write_text(text)
        load_config(tmp_path / "slabseg.toml", {})


def test_with_no_configuration_it_serves_the_shipped_models_on_loopback(request, tmp_path):
    if not is_inside(request):
        return
    service = Service(tmp_path, environment={"HOME": tmp_path, "XDG_DATA_HOME": None})
    service.command = sys.executable, "-m", "runtime", "serve"
    with service:
        assert (service.said["DICOM"], service.url) == ("SLABSEG@127.0.0.1:11112", "http://127.0.0.1:8104")
        assert (tmp_path / ".local/share/slabseg/spool/token").read_text().strip() == service.token
        listening = run("ss", "--listening", "--tcp", "--udp", "--numeric", "--no-header").stdout.splitlines()
        assert {line.split()[4] for line in listening} == {"127.0.0.1:11112", "127.0.0.1:8104"}
        assert [model["name"] for model in service.http.get("/v1/models").json()] == Model.shipped()
        assert not any(send(service.port, series_of(SCAN, Modality="PT")))
        assert [job["state"] for job in service.jobs()] == ["receiving"]


def test_the_walk_through_finds_a_liver(request, shared, tmp_path):
    if not is_inside(request, "Orthanc", "dcmsend", "curl"):
        return
    ct, label = (read_scan(shared / "data/liver" / part / "ircad_17.nii.gz") for part in ("imagesTs", "labelsTs"))
    scan, liver = Scan(ct.voxels[::2].astype(np.int16), ct.affine * (1, 1, 2, 1)), label.voxels[::2] > 0
    series = series_of(scan)
    originals = [*series, dose_report(series[0].StudyInstanceUID)]
    save_series(originals, tmp_path / "study")
    shutil.make_archive(tmp_path / "study", "zip", tmp_path / "study")
    (start_service, start_orthanc), steps, upload = (block.strip().splitlines() for block in blocks("sh"))

    service = Service(tmp_path)
    assert start_service == f"slabseg serve --config {service.config.name}"
    for name, language in (("slabseg.toml", "toml"), ("orthanc.json", "json"), ("forward.lua", "lua")):
        (tmp_path / name).write_text(blocks(language)[0])
    with service, Orthanc(tmp_path, shlex.split(start_orthanc)) as orthanc:
        for step in (*steps, *upload):
            done = run("sh", "-c", step, cwd=tmp_path, TCP_NODELAY=1, PATH="/usr/bin:/bin")
            assert done.returncode == 0, done.stderr
        stored = f'slabseg_instances_total{{outcome="stored"}} {2 * len(originals) + len(RESULT_KINDS)}'
        eventually(lambda: stored in service.http.get("/metrics").text)
        service.wait_until_idle()
        assert [job["state"] for job in service.jobs()] == ["done"]
        results = {result.Modality: result for result in orthanc.results(originals)}
        assert len(orthanc.results(originals)) == 3 and sorted(results) == RESULT_KINDS
    mask = mask_in(results["SEG"], series)
    assert 2 * (mask & liver).sum() / (mask.sum() + liver.sum()) > 0.85
    np.testing.assert_array_equal(read_scan(tmp_path / "mask.nii.gz").voxels, mask)


def test_orthanc_gets_the_right_results_for_both_phases_by_dicomweb(request, model, tmp_path):
    need(Path(DICOMWEB_PLUGIN).exists(), "Debian's orthanc-dicomweb")
    if not is_inside(request, "Orthanc"):
        return
    login = {"AuthenticationEnabled": True, "RegisteredUsers": {"ai": "pw"}, "Plugins": [DICOMWEB_PLUGIN]}
    (tmp_path / "orthanc.json").write_text(json.dumps({"DicomModalities": MODALITIES} | login))
    orthanc, study = Orthanc(tmp_path), Study()
    orthanc.http.auth = "ai", "pw"
    settings = {
        "destination": [{"dicomweb": "http://127.0.0.1:8042/dicom-web/", "authorization_variable": "PACS_LOGIN"}],
        "rule": [
            {"model": "bright", "series": "all", "descriptions": "abdomen"},
            {"model": "bright", "max_thickness": 3},
        ],
    }
    with (
        orthanc,
        Service(tmp_path, "--model", model, environment={"PACS_LOGIN": "Basic YWk6cHc="}, **settings) as service,
    ):
        assert orthanc.forward(orthanc.add(study.instances))
        service.wait_until_idle()
        results = orthanc.results(study.instances)
    assert len(results) == 6
    for scan, series in ((study.thick_scan, study.arterial), (study.thin_scan, study.venous)):
        (seg,) = (each for each in results if each.Modality == "SEG" and series[0].SeriesInstanceUID in str(each))
        np.testing.assert_array_equal(mask_in(seg, series), scan.voxels > 50)


def test_orthanc_gets_each_result_once_through_kills_and_an_outage(request, model, tmp_path):
    if not is_inside(request, "Orthanc"):
        return
    (tmp_path / "orthanc.json").write_text(json.dumps({"DicomModalities": MODALITIES}))
    settings = {"settle_seconds": 1, "settle_after_break_seconds": 4, "max_retry_seconds": 0.5}
    service = Service(tmp_path, "--model", model, "--send-to", "ORTHANC@127.0.0.1:4242", **settings)
    moments, studies = random.Random(19), [Study() for _ in range(2 + len(KILLED_WHILE))]
    with Orthanc(tmp_path) as orthanc, service, ThreadPoolExecutor(1) as pacs:
        undisturbed, in_outage, *in_kills = (orthanc.add(study.instances) for study in studies)
        assert orthanc.forward(undisturbed)
        eventually(lambda: orthanc.has_results(studies[0].instances))

        assert orthanc.forward(in_outage)
        orthanc.kill()
        eventually(lambda: any(job["delivery_errors"] for job in service.jobs()))
        service.kill()
        service.start()
        orthanc.start()

        for study, state in zip(in_kills, KILLED_WHILE, strict=True):
            service.wait_until_idle()
            forwarding = pacs.submit(eventually, lambda study=study: orthanc.forward(study))
            wait_for_state_or_end(service, state, forwarding)
            time.sleep(moments.uniform(0, 0.05))
            service.kill()
            service.start()
            forwarding.result()
        service.wait_until_idle()

        assert [job["state"] for job in service.jobs()] == ["done"] * len(studies)
        for study in studies:
            assert_results_of(study.thin_scan, study.venous, orthanc.results(study.instances))


def wait_for_state_or_end(service, state, forwarding):
    """A short state may pass unseen."""

    def is_time():
        is_forwarded, states = forwarding.done(), {job["state"] for job in service.jobs()}
        return state in states or (is_forwarded and states == {"done"})

    eventually(is_time)


def test_a_disk_that_really_fills_up_loses_nothing(request, model, tmp_path):
    if not is_inside(request, "mount"):
        return
    (disk := tmp_path / "spool").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    taken, refused = series_of(SCAN), series_of(noise_scan((3, 200, 200)))
    with Archive() as archive:
        options = *FREE_PORTS, "--model", model, "--send-to", archive.address
        with Service(tmp_path, *options, min_free_mb=0, settle_seconds=1) as service:
            assert not any(send(service.port, taken))
            with pytest.raises(OSError, match="No space"):
                (disk / "ballast").write_bytes(bytes(2**25))
            assert send(service.port, refused) == [0xA700] * 3
            reply = service.http.post("/v1/jobs", content=bytes(2**16))
            assert (reply.status_code, reply.json()["code"]) == (507, "disk_full")
            eventually(lambda: "will be tried again" in service.log.read_text())
            (disk / "ballast").unlink()
            service.wait_until_idle()
            assert {job["state"] for job in service.jobs()} <= {"done", "skipped"}, service.jobs()
        assert_results_of(SCAN, taken, archive.of(taken))
