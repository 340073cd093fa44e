"""Geometry through the whole pipeline, with networks whose right answer is known."""

import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from export.labelled.metrics import dice
from runtime import BackendError, CancelledError, Scan, ScanError
from runtime.backends.base import Backend, BlockingLane
from runtime.model.spec import CleanUp, Slabs
from runtime.pipeline.run import segment_scan
from runtime.pipeline.slabs import plan_tiles
from runtime.pipeline.suitability import check_suitable
from tests.phantoms import (
    ORIENTATIONS,
    THRESHOLD_SPEC,
    identity_backend,
    phantom,
    restore,
    restored_scan,
    threshold_result,
)

STRIDED = Slabs(6, 4, context_mm=5, any_depth=True, plane_multiple=8, halo=8)
PLANS = [Slabs(8, 4), Slabs(16, 14), Slabs(1, 1), STRIDED, replace(STRIDED, any_depth=False)]


def binary_noise(shape, seed=0):
    return Scan(np.random.default_rng(seed).integers(0, 2, shape, np.int16) * 100, np.diag([0.7, 0.9, 1.3, 1]))


def backend_of(network, **options):
    return Backend("test", "cpu", "fp32", [BlockingLane(network)], **options)


@pytest.mark.parametrize("plan", PLANS)
def test_an_identity_network_returns_its_input_at_every_depth(plan):
    for depth in [*range(1, 19), 37, 53]:
        scan = binary_noise((depth, 13, 18))
        np.testing.assert_array_equal(threshold_result(scan, slabs=plan).mask, scan.voxels > 0)


@pytest.mark.parametrize("changes", [{}, {"spacing": (2.0, 2.0, 2.0)}, {"slabs": STRIDED, "plane_size": 24}])
def test_all_storage_orientations_give_the_same_anatomy(changes):
    scan = phantom()
    scan = replace(scan, voxels=scan.voxels * 0.987)  # No voxel lands exactly on the threshold.
    expected = threshold_result(scan, **changes).mask
    assert dice(expected > 0, scan.voxels > 0) > 0.95
    for order, flips in ORIENTATIONS:
        found = threshold_result(restored_scan(scan, order, flips), **changes).mask
        np.testing.assert_array_equal(found, restore(expected, order, flips))


def test_a_sphere_on_a_coarser_grid_stays_smooth_and_in_place():
    offsets = np.moveaxis(np.indices((61, 64, 70)), 0, -1) - (29.3, 33.1, 37.6)
    radius = np.linalg.norm(offsets, axis=-1)
    mask = threshold_result(Scan((radius < 20) * 100.0, np.eye(4)), spacing=(3.0, 3.0, 3.0)).mask > 0
    assert np.abs(offsets[mask].mean(axis=0)).max() < 0.05
    assert radius[mask].max() < 20.6 and radius[~mask].min() > 19.2


@given(st.sampled_from(ORIENTATIONS), st.sampled_from(PLANS), st.integers(0, 22), st.integers(1, 23), st.booleans())
def test_a_range_of_slices_equals_that_part_of_the_whole(orientation, plan, start, length, resampled):
    scan = restored_scan(phantom(), *orientation)
    changes = {"slabs": plan, "spacing": (1.7, 1.7, None if plan.context_mm else 1.7) if resampled else (None,) * 3}
    wanted = range(len(scan.voxels))[start : start + length]
    expected = np.zeros_like(scan.voxels)
    expected[wanted] = threshold_result(scan, **changes).mask[wanted]
    np.testing.assert_array_equal(threshold_result(scan, {"slices": wanted}, **changes).mask, expected)


def test_a_range_pays_only_for_its_slices_and_keeps_its_cut_pieces():
    scan, computed = binary_noise((200, 8, 8)), []

    def network(slab):
        computed.append(slab.shape[2] - 2)
        return slab[:, :, 1:-1] - 0.5

    spec = replace(THRESHOLD_SPEC, slabs=STRIDED, clean_up=CleanUp(min_voxels=10**6))
    result = segment_scan(scan, spec, backend_of(network), slices=range(50, 52))
    assert sum(computed) == 2
    np.testing.assert_array_equal(result.mask[50:52], scan.voxels[50:52] > 0)


def test_strided_slabs_hold_slices_a_context_apart():
    scan = binary_noise((30, 8, 8))
    mask = segment_scan(scan, replace(THRESHOLD_SPEC, slabs=STRIDED), backend_of(lambda x: x[:, :, 2:] - 0.5)).mask
    np.testing.assert_array_equal(mask, scan.voxels[np.minimum(np.arange(30) + 4, 29)] > 0)


@pytest.mark.parametrize(("slice_mm", "stride"), [(0.5, 18), (2.5, 4), (2.9999, 3), (4, 3), (10, 1)])
def test_the_stride_rounds_to_the_more_distant_slice(slice_mm, stride):
    assert replace(STRIDED, context_mm=9).stride(slice_mm) == stride


@pytest.mark.parametrize("body", [slice(90, 120), slice(0, 2), slice(198, 200), slice(0)])
def test_skipping_loses_no_thin_lobe_and_no_organ_at_the_edge(body):
    voxels, computed = np.zeros((200, 16, 16), np.int16), []
    voxels[body, 2:9, 2:9] = 100
    if body.start == 90:
        voxels[120:163, 3, 3] = voxels[162, 3:14, 3] = 100
    spec = replace(THRESHOLD_SPEC, slabs=STRIDED, clean_up=CleanUp(keep_largest=True))
    backend = backend_of(lambda slab: computed.append(slab.shape[2] - 2) or slab[:, :, 1:-1] - 0.5)
    shares = []
    np.testing.assert_array_equal(
        segment_scan(Scan(voxels, np.eye(4)), spec, backend, progress=shares.append).mask, voxels > 0
    )
    assert sum(computed) < 120
    assert shares == sorted(shares) and shares[-1] == 1


@given(st.integers(1, 200), st.integers(3, 64))
def test_tiles_cover_a_plane_once_and_keep_their_halo(eighths, limit_eighths):
    size, tiles = 8 * eighths, plan_tiles(STRIDED, 8 * eighths, 8 * limit_eighths)
    assert np.concatenate([np.arange(size)[tile.read][tile.within] for tile in tiles]).tolist() == list(range(size))
    for read, kept, _ in tiles:
        assert read.stop - read.start <= 8 * limit_eighths and read.start % 8 == 0
        assert read.start <= max(0, kept.start - 8) and read.stop >= min(size, kept.stop + 8)


def test_a_tiled_plane_equals_an_untiled_one():
    def blur(slab):
        return ndimage.uniform_filter(slab[:, :, 1:-1], (1, 1, 1, 17, 17), mode="constant") - 0.5003

    scan, spec = binary_noise((7, 70, 101)), replace(THRESHOLD_SPEC, slabs=STRIDED)
    tiled = segment_scan(scan, spec, backend_of(blur, max_plane=40)).mask
    np.testing.assert_array_equal(tiled, segment_scan(scan, spec, backend_of(blur)).mask)
    with pytest.raises(BackendError, match="at most 16x16"):
        segment_scan(scan, spec, backend_of(blur, max_plane=16))


@pytest.mark.parametrize("value", [np.nan, -np.inf, np.inf])
def test_one_non_finite_logit_raises(value):
    def network(slab):
        logits = np.full_like(slab[:, :, 2:6], -9)
        logits[0, 0, 1, 5, 7] = value
        return logits

    with pytest.raises(BackendError, match="NaN or infinity"):
        segment_scan(phantom(), THRESHOLD_SPEC, backend_of(network))


def test_logits_of_the_wrong_shape_raise():
    with pytest.raises(BackendError, match="shape"):
        segment_scan(phantom(), THRESHOLD_SPEC, backend_of(lambda slab: slab[:, :, 2:6, 1:]))


def test_cancelling_stops_between_slabs():
    cancel, shares = threading.Event(), []
    with pytest.raises(CancelledError):
        threshold_result(
            binary_noise((80, 8, 8)), {"progress": lambda share: (shares.append(share), cancel.set()), "cancel": cancel}
        )
    assert shares == [1 / 20]


def test_a_speck_is_no_organ_and_a_cut_organ_is_flagged():
    speck = phantom()
    result = threshold_result(speck, clean_up=CleanUp(min_ml=20, keep_largest=True))
    assert not result.mask.any() and result.warnings == ["no bright was found"]
    assert threshold_result(speck).warnings == []
    cut = threshold_result(replace(speck, voxels=speck.voxels[10:]))
    assert cut.volumes_ml["bright"] == pytest.approx((speck.voxels[10:] > 0).sum() * 1.1 * 0.9 * 2.5 / 1000)
    assert "cut off" in cut.warnings[0]


def test_memory_does_not_grow_with_labels_times_voxels():
    spec = replace(THRESHOLD_SPEC, labels=tuple(map(str, range(26))), spacing=(2.0, 2.0, 2.0))
    backend = backend_of(lambda slab: slab[:, :, 2:6] - np.linspace(0.5, 1, 26, dtype=np.float32).reshape(-1, 1, 1, 1))
    scan = phantom((1000, 64, 64), (1, 1, 1))
    segment_scan(phantom(), spec, backend)
    tracemalloc.start()
    segment_scan(scan, spec, backend)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * scan.voxels.size


@pytest.mark.parametrize("mm", [1000, 1e-4])
def test_a_spacing_in_the_wrong_units_is_refused(mm):
    with pytest.raises(ScanError, match="units"):
        segment_scan(
            phantom(spacing=(mm, mm, mm)), replace(THRESHOLD_SPEC, spacing=(2, 2, 2)), identity_backend(Slabs(8, 4))
        )


@pytest.mark.parametrize(
    ("voxels", "affine"),
    [
        (np.zeros((3, 3)), np.eye(4)),
        (np.zeros((0, 3, 3)), np.eye(4)),
        (np.zeros((3, 3, 3), complex), np.eye(4)),
        (np.zeros((3, 3, 3)), np.eye(3)),
        (np.zeros((3, 3, 3)), np.diag([1, 0, 1, 1])),
        (np.zeros((3, 3, 3)), np.eye(4) * np.nan),
    ],
)
def test_what_is_no_scan_is_refused(voxels, affine):
    with pytest.raises(ScanError):
        Scan(voxels, affine)


def body_in_hounsfield_units():
    tissues = np.random.default_rng(0).choice([-100, 40, 900], (23, 37, 30), p=[0.3, 0.6, 0.1])
    return np.where(phantom().voxels > 0, tissues, -1000) + np.random.default_rng(1).normal(0, 8, tissues.shape)


@pytest.mark.parametrize("window", [(-2000, 4000), (-40, 160), (-160, 240), (0, 200)])
def test_a_ct_model_takes_a_ct_clipped_to_a_window(window):
    scan = Scan(body_in_hounsfield_units().clip(*window), np.eye(4))
    assert check_suitable(scan, replace(THRESHOLD_SPEC, modality="CT")) is None


@pytest.mark.parametrize(
    "rescale",
    [
        lambda hu: (hu.clip(-160, 240) + 160) / 400,
        lambda hu: (hu.clip(-160, 240) + 160) / 400 * 255,
        lambda hu: (hu - hu.mean()) / hu.std(),
        lambda hu: hu + 1024,
        lambda hu: np.abs(hu + 1000),
    ],
)
def test_a_ct_model_refuses_other_values(rescale):
    with pytest.raises(ScanError, match="Hounsfield"):
        check_suitable(Scan(rescale(body_in_hounsfield_units()), np.eye(4)), replace(THRESHOLD_SPEC, modality="CT"))


def test_a_model_refuses_the_other_modality():
    with pytest.raises(ScanError, match="for CT, but this scan is MR"):
        check_suitable(Scan(body_in_hounsfield_units(), np.eye(4), "MR"), replace(THRESHOLD_SPEC, modality="CT"))
    with pytest.raises(ScanError, match="like a CT"):
        check_suitable(Scan(body_in_hounsfield_units(), np.eye(4)), THRESHOLD_SPEC)
