"""The patch pipeline against plain NumPy and against nnU-Net's own functions, with a function for a network."""

import json
import threading
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter, zoom

from runtime import BackendError, CancelledError, Scan, SegmentationError
from runtime.backends.base import Backend, BlockingLane
from runtime.backends.ensemble import Ensemble
from runtime.model.archive import blamed_on
from runtime.model.patches import Part, Patches, Window
from runtime.model.spec import Channel, ModelSpec
from runtime.model.steps import Crop, Resample, Transpose
from runtime.pipeline.clean_up import remeasure
from runtime.pipeline.patches import blender, on_gpu, resampling
from runtime.pipeline.patches.layout import patch_starts, patch_weights
from runtime.pipeline.patches.prepare import Prepared
from runtime.pipeline.patches.volumes import Stored
from runtime.pipeline.run import segment_scan
from tests import oracles

SIZES = st.tuples(*[st.integers(1, 14)] * 3)
SPACINGS = st.tuples(*[st.sampled_from([0.75, 1.0, 1.25, 2.0, 4.5])] * 3)
HEAD = np.array([[0, 0, 0], [1, 0.2, -0.3], [-1, 0.5, -0.4]], np.float32)


def features(patch):
    """Like instance norm it depends on the whole patch, and like a convolution on which way that lies."""
    values = patch[:, 0] - patch.mean()
    return np.stack([values, np.roll(values, 1, axis=3)], axis=4)


def spec_for(window, *, steps=(), shared=(), orientation=None, modality="any"):
    patches = Patches((Part(window, (0, 9, 4), steps, features=2),), orientation, shared)
    return ModelSpec.imported("toy", {4: "b", 9: "a"}, (Channel("only", modality),), patches)


class TensorLane(BlockingLane):
    keeps_output = True

    def wait(self):
        return torch.from_numpy(super().wait())


def segment(scan, spec, network=features, lane=BlockingLane, device="cpu", **options):
    lanes = Backend("test", device, "fp32", [lane(network), lane(network)])
    return segment_scan(scan, spec, Ensemble([SimpleNamespace(head=lambda: HEAD)], lanes, None, 2), **options)


def blobs(shape, spacing=(1, 1, 1)):
    values = gaussian_filter(np.random.default_rng(0).standard_normal(shape), 1)
    return Scan((4 * values).astype(np.float32), np.diag([*spacing[::-1], 1]))


def prepared(voxels, spacing, steps):
    (channel,) = Prepared.start([Stored(voxels)], spacing).after(steps, back_by_nearest=False).channels
    return channel.read(tuple(slice(0, size) for size in channel.shape))


def plain_logits(volume, window):
    """Every patch added into one whole array."""
    widths = [
        ((missing := max(p - n, 0)) // 2, missing - missing // 2)
        for n, p in zip(volume.shape, window.size, strict=True)
    ]
    padded = np.pad(volume, widths, window.padding)
    sums, total, weights = np.zeros((*padded.shape, 2)), np.zeros(padded.shape), patch_weights(window)
    for starts in product(*(patch_starts(window, axis, size) for axis, size in enumerate(padded.shape))):
        box = tuple(map(slice, starts, np.add(starts, window.size)))
        for axes in (axes for count in range(4) for axes in combinations(window.mirror, count)):
            sums[box] += weights[..., None] * np.flip(features(np.flip(padded[box], axes)[None, None])[0], axes)
            total[box] += weights
    inner = tuple(slice(before, before + size) for (before, _), size in zip(widths, volume.shape, strict=True))
    return (sums / total[..., None])[inner] @ HEAD[:, :2].T + HEAD[:, 2]


@st.composite
def windows(draw):
    return Window(
        size=draw(st.tuples(*[st.integers(4, 9)] * 3)),
        step=(draw(st.sampled_from([0.5, 0.8, 1])),) * 3,
        spread=draw(st.sampled_from(["even", "fixed"])),
        sigma=draw(st.sampled_from([None, (0.125,) * 3])),
        padding=draw(st.sampled_from(["constant", "edge"])),
        mirror=draw(st.sampled_from([(), (2,), (0, 1)])),
    )


@pytest.mark.parametrize("lane", [BlockingLane, TensorLane])
@given(shape=SIZES, window=windows(), mm=st.sampled_from([0.8, 1, 1.7]), painted=st.sampled_from([200, 10**6]))
def test_cells_give_what_one_whole_array_gives(lane, shape, window, mm, painted):
    scan, steps = blobs(shape), (Resample((mm,) * 3),)
    logits = plain_logits(prepared(scan.voxels, (1, 1, 1), steps), window)
    factors = np.divide(shape, logits.shape[:3])
    back = np.stack([zoom(logits[..., c], factors, order=1, mode="nearest", grid_mode=True) for c in range(3)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blender, "CELL_VALUES", 1)
        patch.setattr(on_gpu, "PAINTED_VALUES", painted)
        result = segment(scan, spec_for(window, steps=steps), lane=lane, probabilities=True)
    is_clear = np.diff(np.sort(back, axis=0), axis=0)[-1] > 2e-3
    np.testing.assert_array_equal(result.mask[is_clear], np.take([0, 9, 4], back.argmax(axis=0))[is_clear])
    np.testing.assert_allclose(result.probabilities, (np.exp(back) / np.exp(back).sum(axis=0))[[2, 1]], atol=1e-3)


@given(SIZES, SPACINGS, SPACINGS, st.sampled_from(["CT", "ZScore", "RescaleTo01"]), st.permutations(range(3)))
def test_a_scan_is_prepared_as_nnunet_prepares_it(shape, spacing, target, scheme, order):
    oracles.need_oracles()
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    from export.importers.nnunet.plans import steps_of

    voxels = np.pad(np.rint(200 * blobs(np.add(shape, 5)).voxels), ((1, 0), (0, 2), (1, 1)))
    voxels[3:5, 2:4, 3:5] = voxels[:3, :2, :3] = 0  # A hole, and a notch.
    plans = oracles.plans_for(schemes=[scheme], spacing=target) | {"transpose_forward": order}
    plans["configurations"]["3d_fullres"]["use_mask_for_norm"] = [True]
    configured = (manager := PlansManager(plans)).get_configuration("3d_fullres")
    theirs = configured.preprocessor_class(False).run_case_npy(
        voxels[None], None, {"spacing": spacing}, manager, configured, {}
    )
    ours = prepared(voxels, spacing, steps_of(plans, plans["configurations"]["3d_fullres"]))
    np.testing.assert_allclose(ours, theirs[0][0], atol=2e-4)


@given(st.integers(1, 700), st.integers(8, 200), st.sampled_from([0.5, 0.8]))
def test_patches_lie_where_nnunet_puts_them(extra, length, step):
    oracles.need_oracles()
    from nnunetv2.inference.sliding_window_prediction import compute_steps_for_sliding_window

    (theirs,) = compute_steps_for_sliding_window([length + extra], [length], step)
    assert patch_starts(Window((length,) * 3, (step,) * 3), 0, length + extra) == theirs


SPECS = [
    spec_for(Window((6, 6, 8)), steps=(Transpose((2, 0, 1)), Crop(), Resample((1.3, 0.9, 1.1))), orientation="RAS"),
    spec_for(Window((6, 6, 8)), shared=(Resample((1.5,) * 3, "corners"),), orientation="LIP"),
]


@pytest.mark.parametrize("spec", SPECS)
@given(order=st.permutations(range(3)), flips=st.sets(st.integers(0, 2)), start=st.integers(0, 9))
def test_neither_storage_order_nor_a_range_of_slices_changes_a_voxel(spec, order, flips, start):
    scan = blobs((13, 12, 11))
    columns = [(-1 if axis in flips else 1) * scan.affine[:, 2 - axis] for axis in reversed(order)]
    turned = Scan(np.flip(scan.voxels, tuple(flips)).transpose(order), np.column_stack([*columns, (0, 0, 0, 1)]))
    expected = np.flip(segment(scan, spec).mask, tuple(flips)).transpose(order).copy()
    assert len(np.unique(expected)) == 3
    np.testing.assert_array_equal(segment(turned, spec).mask, expected)
    expected[:start] = expected[start + 2 :] = 0
    result = segment(turned, spec, slices=range(start, start + 2), labels=["a"])
    np.testing.assert_array_equal(result.mask, np.where(expected == 9, expected, 0))
    assert result.organs == remeasure(result.mask.copy(), result.organs, result.slices)


@pytest.mark.parametrize("spec", SPECS)
@given(
    window=windows(),
    activation=st.sampled_from(["softmax", "sigmoid"]),
    interpolate=st.sampled_from(["logits", "probabilities"]),
    quantum=st.sampled_from([0, 1e-3]),
    start=st.integers(0, 9),
    room=st.sampled_from([0, 0.5]),
)
def test_a_gpu_paints_what_the_host_paints(spec, window, activation, interpolate, quantum, start, room):
    window = replace(window, floor=quantum, quantum=quantum)
    part = replace(spec.patches.parts[0], window=window, activation=activation, interpolate=interpolate)
    run = partial(segment, blobs((13, 12, 11)), replace(spec, patches=replace(spec.patches, parts=(part,))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_gpu, "SHARE_OF_FREE_MEMORY", room)
        host, card = (
            run(lane=lane, slices=range(start, 13), probabilities=True) for lane in (BlockingLane, TensorLane)
        )
    assert np.mean(host.mask != card.mask) < 0.005
    assert np.mean(np.abs(host.probabilities - card.probabilities) > 1e-3) < 0.02


@pytest.mark.parametrize("spec", SPECS)
def test_preparing_a_row_ahead_for_a_gpu_changes_no_voxel(spec):
    scan = blobs((20, 19, 18))
    np.testing.assert_array_equal(segment(scan, spec, device="cuda:0").mask, segment(scan, spec).mask)


@pytest.mark.parametrize("spec", SPECS)
def test_a_spec_survives_json(spec):
    assert ModelSpec.from_json(json.loads(json.dumps(asdict(spec)))) == spec


@pytest.mark.parametrize("spec", SPECS)
@settings(max_examples=150)
@given(st.data(), st.sampled_from([None, -1, 0, 1, 3, 0.5, 1e300, float("nan"), "x", [], [[]], {}, True]))
def test_any_value_in_the_manifest_gives_a_mask_or_an_error(spec, data, value):
    fields = json.loads(json.dumps(asdict(spec)))
    parent, key = data.draw(st.sampled_from(list(places_in(fields["patches"]))))
    parent[key] = value
    with suppress(SegmentationError):
        with blamed_on("the model"):
            changed = ModelSpec.from_json(fields)
        assert segment(blobs((5, 6, 7)), changed).mask.shape == (5, 6, 7)


def places_in(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places_in(node[key])


def test_what_is_held_follows_the_overlaps_and_not_the_length(monkeypatch):
    held, add = [], blender.Blender.add

    def noting(self, *arguments):
        add(self, *arguments)
        held.append(sum(cell.levels.nbytes for cell in self._waiting.values()))

    monkeypatch.setattr(blender.Blender, "add", noting)
    peaks = []
    for shape in ((40, 16, 16), (160, 16, 16), (16, 16, 160)):
        held.clear()
        segment(blobs(shape), spec_for(Window((8, 8, 8))))
        peaks.append(max(held))
        assert held[-1] == 0
    assert peaks[0] == peaks[1] == peaks[2] > 0


def test_nan_is_air_to_the_network_and_background_in_the_mask():
    scan, spec = blobs((8, 8, 8)), spec_for(Window((8, 8, 8)), modality="CT")
    seen = np.broadcast_to(np.arange(8) > 1, (8, 8, 8))
    with_nan, with_air = (replace(scan, voxels=np.where(seen, scan.voxels, gap)) for gap in (np.nan, -1024))
    np.testing.assert_array_equal(segment(with_nan, spec).mask, segment(with_air, spec).mask * seen)


@pytest.mark.parametrize("fault", [lambda out: out * np.nan, lambda out: out + np.inf, lambda out: out[..., :1]])
@pytest.mark.parametrize("lane", [BlockingLane, TensorLane])
def test_a_faulty_output_makes_no_mask(fault, lane):
    with pytest.raises(BackendError, match="the network returned"):
        segment(blobs((8, 8, 12)), spec_for(Window((8, 8, 8))), lambda patch: fault(features(patch)), lane)


def test_a_job_can_be_cancelled_between_patches():
    cancel, shares = threading.Event(), []
    with pytest.raises(CancelledError):
        segment(
            blobs((20, 20, 20)), SPECS[0], cancel=cancel, progress=lambda share: (shares.append(share), cancel.set())
        )
    assert len(shares) == 1


@pytest.mark.parametrize("method", ["linear", "cubic"])
def test_a_box_that_is_resampled_in_halves_is_the_same(monkeypatch, method):
    voxels, steps = blobs((60, 30, 24)).voxels, (Resample(spacing=(2, 2, 2), method=method),)
    whole = prepared(voxels, (0.5, 1, 1), steps)
    monkeypatch.setattr(resampling, "MOST_SOURCE_VOXELS", 9000)
    np.testing.assert_allclose(prepared(voxels, (0.5, 1, 1), steps), whole, atol=1e-6)
