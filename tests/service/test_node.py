"""The DICOM listener alone: what it takes, what it refuses, and what it leaves on disk."""

import copy
import errno
import shutil
import socket
import ssl
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydicom import uid
from pynetdicom import AE
from pynetdicom.sop_class import StudyRootQueryRetrieveInformationModelFind

from runtime import read_scan
from runtime.readers.dicom.pixels import READABLE_SYNTAXES
from runtime.service import intake, spool
from runtime.service.dicom.node import Node
from runtime.service.jobs import State
from tests.dicom_series import ENCODERS, assert_same_scan, enhanced_of, noise_scan, save_series, series_of, transcoded
from tests.processes import need, run
from tests.service.harness import LOOPBACK, associate, eventually, make_certificate, send, spooled_instances
from tests.service.studies import SCAN

OUT_OF_RESOURCES = 0xA700
ABORT = 7


@pytest.fixture
def start(make_core):
    """Returns a core, and the port of its node."""
    running = []

    def start_node(dicom=(), **settings):
        core = make_core(dicom={"listen": f"{LOOPBACK}:0", **dict(dicom)}, **settings)
        node = Node(core.config.dicom, core.intake, core.metrics)

        def accept():
            while not core.stopping.is_set():
                node.accept_next()
            node.close()

        running.append(core)
        threading.Thread(target=accept, daemon=True).start()
        return core, node.address.port

    yield start_node
    for core in running:
        core.stopping.set()


def only_series(core):
    (folder,) = core.spool.studies.glob("*/series/*")
    return folder


def ended(core, outcome):
    return core.metrics.registry.get_sample_value("slabseg_associations_total", {"outcome": outcome})


def echoes(port, **options):
    association = associate(port, **options)
    answered = association.is_established and association.send_c_echo().Status == 0
    association.release()
    return answered


def test_every_transfer_syntax_arrives_unchanged_in_any_order_over_several_associations(start):
    core, port = start()
    syntaxes = [*uid.UncompressedTransferSyntaxes, uid.RLELossless, *ENCODERS]
    scan = noise_scan((len(syntaxes), 9, 11))
    slices = [transcoded(dataset, syntax) for dataset, syntax in zip(series_of(scan), syntaxes, strict=True)]
    with ThreadPoolExecutor(4) as senders:
        assert not any(senders.map(lambda dataset: send(port, [dataset])[0], slices[::-1]))
    assert {dataset.file_meta.TransferSyntaxUID for dataset in spooled_instances(core.spool.root)} == set(syntaxes)
    assert_same_scan(read_scan(only_series(core)), scan)


def test_an_instance_of_many_packets_arrives_whole(start):
    core, port = start()
    scan = noise_scan((20, 512, 512))
    assert send(port, [enhanced_of(series_of(scan))]) == [0]
    assert_same_scan(read_scan(only_series(core)), scan)


def test_dcmtk_echoes_and_stores(start, tmp_path):
    need(shutil.which("dcmsend"), "Debian's dcmtk")
    core, port = start()
    scan = noise_scan((4, 200, 200))
    files = save_series(series_of(scan), tmp_path / "in")
    assert run(shutil.which("dcmsend").replace("dcmsend", "echoscu"), LOOPBACK, port).returncode == 0
    assert run("dcmsend", "--max-send-pdu", 4096, LOOPBACK, port, *files).returncode == 0
    assert_same_scan(read_scan(only_series(core)), scan)


def test_what_is_negotiated(start):
    _, port = start()
    entity = AE()
    for syntax in READABLE_SYNTAXES:
        entity.add_requested_context(uid.MRImageStorage, syntax)
    entity.add_requested_context(uid.CTImageStorage, [uid.JPEGBaseline8Bit, uid.MPEG2MPML, uid.ImplicitVRLittleEndian])
    entity.add_requested_context("1.3.12.2.1107.5.9.1")
    entity.add_requested_context(uid.VideoEndoscopicImageStorage, uid.MPEG2MPML)
    entity.add_requested_context(StudyRootQueryRetrieveInformationModelFind)
    association = entity.associate(LOOPBACK, port)
    association.release()
    accepted = [context.transfer_syntax[0] for context in association.accepted_contexts]
    assert accepted == [*READABLE_SYNTAXES, uid.ImplicitVRLittleEndian, uid.ImplicitVRLittleEndian]
    assert [context.result for context in association.rejected_contexts] == [4, 3]


def test_an_instance_is_synced_before_it_is_acknowledged(start, monkeypatch):
    core, port = start()
    synced, sync = [], spool.sync
    for module in (spool, intake):
        monkeypatch.setattr(module, "sync", lambda path: (sync(path), synced.append(path)))
    first = series_of(SCAN)[:1]
    association = associate(port, first)
    assert association.send_c_store(first[0]).Status == 0
    series = only_series(core)
    assert {next(series.iterdir()), series, *series.parents[:3]} <= set(synced)
    association.release()


@pytest.mark.filterwarnings("ignore")
def test_uids_never_become_paths(start, tmp_path):
    core, port = start()
    odd = {"StudyInstanceUID": "../../out", "SeriesInstanceUID": "/series", "SOPInstanceUID": "../x", "PatientID": ".."}
    assert send(port, series_of(SCAN, **odd)[:1]) == [0]
    (path,) = tmp_path.rglob("*.dcm")
    assert path.parent == only_series(core)
    assert all(name.isalnum() for name in path.with_suffix("").relative_to(core.spool.root).parts)


def test_two_patients_with_the_same_uids_are_kept_apart(start):
    core, port = start()
    one = series_of(SCAN)[0]
    other = copy.deepcopy(one)
    other.PatientID = "MRN-2"
    assert send(port, [one, other, one]) == [0, 0, 0]
    assert len(list(core.spool.studies.iterdir())) == len(spooled_instances(core.spool.root)) == 2


def test_a_corrected_instance_replaces_the_first(start):
    core, port = start()
    first = series_of(SCAN)[0]
    corrected = copy.deepcopy(first)
    corrected.RescaleIntercept = -1000
    assert send(port, [first, corrected]) == [0, 0]
    assert [dataset.RescaleIntercept for dataset in spooled_instances(core.spool.root)] == [-1000]


def test_an_instance_without_a_study_is_refused_and_the_next_is_taken(start):
    core, port = start()
    assert send(port, [series_of(SCAN, StudyInstanceUID="")[0], series_of(SCAN)[0]]) == [0xA900, 0]
    assert len(spooled_instances(core.spool.root)) == 1


def test_an_instance_over_the_limit_is_refused(start):
    core, port = start({"max_instance_mb": 1})
    assert send(port, [enhanced_of(series_of(noise_scan((20, 512, 512)))), series_of(SCAN)[0]]) == [OUT_OF_RESOURCES, 0]
    assert len(spooled_instances(core.spool.root)) == 1
    assert not list(core.spool.scratch.iterdir())


def test_a_full_queue_refuses_a_new_study_but_completes_the_one_it_has(start):
    core, port = start(max_queue=1)
    first, second = series_of(SCAN), series_of(SCAN)
    assert send(port, [first[0], second[0], first[1]]) == [0, OUT_OF_RESOURCES, 0]
    assert core.health() == "queue_full"


def test_the_disks_reserve_is_kept(start):
    core, port = start(min_free_mb=1e11)
    assert send(port, series_of(SCAN)[:1]) == [OUT_OF_RESOURCES]
    assert core.health() == "disk_full"
    assert echoes(port)
    assert not core.store.in_state(*State)


def test_a_study_waits_longer_for_a_slice_that_was_refused(start, monkeypatch):
    core, port = start(settle_seconds=1e-3, settle_after_break_seconds=1000)
    slices = series_of(SCAN)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(intake, "_keep", full)
        assert send(port, slices[:1]) == [OUT_OF_RESOURCES]
    assert not any(send(port, slices[1:]))
    core.intake.settle()
    assert core.store.counts()[State.RECEIVING] == 1
    assert send(port, slices[:1]) == [0]
    eventually(lambda: core.intake.settle() or core.store.counts()[State.QUEUED])


def test_a_study_waits_longer_after_an_abort_but_not_for_an_idle_association(start):
    core, port = start(settle_seconds=1e-3, settle_after_break_seconds=1000)
    slices = series_of(SCAN)
    association = associate(port, slices)
    association.send_c_store(slices[0])
    association.abort()
    eventually(lambda: ended(core, "aborted"))
    core.intake.settle()
    assert core.store.counts()[State.RECEIVING] == 1
    association = associate(port, slices)
    association.send_c_store(slices[1])
    eventually(lambda: core.intake.settle() or core.store.counts()[State.QUEUED], seconds=10)
    association.release()


def test_only_listed_callers_get_in(start):
    _, port = start({"callers": ["CT1@127.0.0.0/8", "CT2@192.0.2.7"]})
    assert echoes(port, title="CT1")
    for options in ({"title": "CT2"}, {"title": "CT3"}, {"title": "CT1", "called": "OTHER"}):
        assert associate(port, **options).is_rejected


@pytest.mark.skipif(sys.platform == "darwin", reason="its loopback has one address")
def test_idle_connections_of_an_unlisted_host_keep_no_caller_out(start):
    core, port = start({"callers": ["SCANNER@127.0.0.1"], "max_associations": 1})
    with ExitStack() as opened:
        for _ in range(40):
            opened.enter_context(socket.create_connection((LOOPBACK, port), source_address=("127.0.0.2", 0)))
        assert echoes(port)
        assert ended(core, "too_many") == 8


def test_associations_are_bounded(start):
    _, port = start({"max_associations": 1})
    first, second = associate(port), associate(port)
    assert first.is_established
    assert (second.acceptor.primitive.result, second.acceptor.primitive.diagnostic) == (2, 2)
    first.release()
    eventually(lambda: echoes(port))


def test_tls_with_client_certificates(start, tmp_path):
    (certificate, key), scanner = make_certificate(tmp_path, "node"), make_certificate(tmp_path, "scanner")
    _, port = start({"certificate": certificate, "key": key, "ca": scanner[0]})
    anonymous, known = (ssl.create_default_context(cafile=certificate) for _ in range(2))
    known.load_cert_chain(*scanner)
    with socket.create_connection((LOOPBACK, port)):  # One that never shakes hands holds up nobody.
        assert send(port, series_of(SCAN)[:1], tls=known) == [0]
    assert not echoes(port, tls=anonymous)
    assert not echoes(port)


def reply_to(port, data):
    with socket.create_connection((LOOPBACK, port), timeout=20) as connection:
        connection.sendall(data)
        return connection.recv(1)[0]


def test_a_silent_peer_and_an_oversized_packet_are_aborted(start):
    _, port = start({"idle_seconds": 0.2})
    assert reply_to(port, b"") == reply_to(port, struct.pack(">BxI", 1, 2**32 - 1)) == ABORT


def test_malformed_packets_end_only_their_own_association(start):
    core, port = start({"idle_seconds": 0.05, "max_associations": 2})

    @settings(max_examples=20, suppress_health_check=list(HealthCheck))
    @given(kind=st.integers(0, 8), body=st.binary(max_size=120))
    def check(kind, body):
        assert reply_to(port, struct.pack(">BxI", kind, len(body)) + body) in (2, ABORT)

    check()
    eventually(lambda: echoes(port))
    assert not core.store.in_state(*State)
