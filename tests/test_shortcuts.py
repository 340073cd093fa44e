"""Locating first, and averaging thin slices, save work and keep the mask."""

from dataclasses import replace

import numpy as np
import pytest

from export.labelled.metrics import dice
from export.shortcuts import try_shortcuts
from runtime import Scan
from runtime.backends.base import Backend, BlockingLane
from runtime.model.shortcuts import Shortcuts
from runtime.model.spec import CleanUp, Slabs
from runtime.pipeline.run import segment_scan
from tests.phantoms import ORIENTATIONS, THRESHOLD_SPEC, phantom, restore, restored_scan

LOCATING = replace(THRESHOLD_SPEC, spacing=(1, 1, 1), shortcuts=Shortcuts(locate=True))
STRIDED = replace(
    THRESHOLD_SPEC,
    spacing=(3, 3, None),
    slabs=Slabs(6, 4, context_mm=9, any_depth=True),
    clean_up=CleanUp(keep_largest=True),
    shortcuts=Shortcuts(thinnest_mm=2.7),
)


def counting_backend(spec):
    sizes, margin = [], spec.slabs.margin

    def network(slab):
        sizes.append(slab.size)
        return 20 * (slab[:, :, margin:-margin] - 0.5)

    return Backend("counting", "cpu", "fp32", [BlockingLane(network)]), sizes


def run(scan, spec, **options):
    """The mask, the voxels that the network was given, and the progress."""
    (backend, sizes), shares = counting_backend(spec), []
    mask = segment_scan(scan, spec, backend, progress=shares.append, **options).mask
    assert shares == sorted(shares) and shares[-1] == 1
    return mask, sum(sizes)


def column(corner=(70, 90)):
    voxels = np.zeros((16, 190, 200), np.int16)
    voxels[:, corner[0] : corner[0] + 20, corner[1] : corner[1] + 20] = 100
    return voxels


@pytest.mark.parametrize("corner", [(70, 90), (0, 180)])
@pytest.mark.parametrize("orientation", ORIENTATIONS[:8:3])
def test_locating_first_gives_the_same_mask_for_a_third_of_the_work(corner, orientation):
    scan = restored_scan(Scan(column(corner), np.eye(4)), *orientation)
    (mask, work), (_, whole_work) = run(scan, LOCATING), run(scan, LOCATING, skip_empty=False)
    np.testing.assert_array_equal(mask, restore(column(corner), *orientation) > 50)
    assert work < whole_work / 3


@pytest.mark.parametrize("with_column", [True, False])
def test_a_part_that_the_coarse_pass_cannot_see_is_not_lost(with_column):
    voxels = column() * with_column
    voxels[8, 80, 5:100] = 100
    np.testing.assert_array_equal(run(Scan(voxels, np.eye(4)), LOCATING)[0], voxels > 50)


def test_each_slab_of_a_slanting_column_runs_on_its_own_part_of_the_planes():
    voxels = np.zeros((64, 190, 200), np.int16)
    for z, plane in enumerate(voxels):
        plane[20 + 2 * z : 40 + 2 * z, 90:110] = 100
    backend, sizes = counting_backend(LOCATING)
    np.testing.assert_array_equal(segment_scan(Scan(voxels, np.eye(4)), LOCATING, backend).mask, voxels > 50)
    assert max(sizes[-16:]) <= LOCATING.slabs.depth * 80 * 64


@pytest.mark.parametrize("with_spur", [False, True])
@pytest.mark.parametrize("orientation", ORIENTATIONS[:8:3])
def test_slices_between_probes_run_around_the_organ_and_lose_no_spur_that_the_probes_miss(with_spur, orientation):
    voxels = np.tile(column(), (3, 1, 1))
    voxels[19, 80, 5:90] = 100 * with_spur
    scan = restored_scan(Scan(voxels, np.diag([3.0, 3, 3, 1])), *orientation)
    (mask, work), (_, whole_work) = (run(scan, replace(STRIDED, shortcuts=Shortcuts(locate=s))) for s in (True, False))
    np.testing.assert_array_equal(mask, scan.voxels > 50)
    assert work < 0.6 * whole_work


@pytest.mark.parametrize("slices", [None, range(20, 21)])
@pytest.mark.parametrize("depth", [21, 23, 24])
def test_the_last_slab_can_end_with_the_scan(depth, slices):
    spec = replace(THRESHOLD_SPEC, slabs=replace(THRESHOLD_SPEC.slabs, ends_inside=True))
    scan, seen = Scan(np.random.default_rng(0).choice([0, 100], (depth, 16, 16)), np.eye(4)), []
    lane = BlockingLane(lambda slab: seen.append(slab[0, 0] * 100) or slab[:, :, 2:-2] - 0.5)
    mask = segment_scan(scan, spec, Backend("test", "cpu", "fp32", [lane]), slices=slices).mask
    np.testing.assert_allclose(seen[-1][:-2], scan.voxels[-6:])
    np.testing.assert_array_equal(mask[slices or ...], scan.voxels[slices or ...] > 50)


def test_thin_slices_are_averaged_and_thick_ones_are_not():
    thin, thick = phantom((150, 37, 30), (3, 3, 0.8)), phantom((60, 37, 30), (3, 3, 2))
    (mask, work), (plain, plain_work) = (
        run(thin, replace(STRIDED, shortcuts=s)) for s in (STRIDED.shortcuts, Shortcuts())
    )
    assert dice(mask, plain) > 0.99 and work < plain_work / 2
    np.testing.assert_array_equal(run(thick, STRIDED)[0], thick.voxels > 50)


def test_probabilities_of_thin_slices_are_averaged_too_but_never_skipped():
    thin, (backend, sizes) = phantom((150, 37, 30), (3, 3, 0.8)), counting_backend(STRIDED)
    short = segment_scan(thin, STRIDED, backend, probabilities=True).probabilities
    work, whole = sum(sizes), segment_scan(thin, STRIDED, backend, probabilities=True, skip_empty=False).probabilities
    assert work < sum(sizes) / 3 and np.abs(short - whole).mean() < 0.005
    np.testing.assert_allclose(short[:, :5], whole[:, :5], rtol=1e-3)


def test_the_export_keeps_a_shortcut_only_where_no_piece_is_lost():
    spec, voxels = replace(LOCATING, shortcuts=Shortcuts()), column()
    backend, _ = counting_backend(spec)
    assert try_shortcuts(spec, backend, [Scan(voxels, np.eye(4))])[0].locate
    assert "not tried" in try_shortcuts(spec, backend, [phantom()])[1]
    voxels[8, 5, 5] = 100
    assert try_shortcuts(spec, backend, [Scan(voxels, np.eye(4))])[0] == Shortcuts()
