"""Finding components while the mask is being made, and the survey of logits that goes with it."""

from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from runtime.model.spec import CleanUp
from runtime.pipeline.clean_up import clean_up
from runtime.pipeline.kernels.components import ComponentFinder
from runtime.pipeline.shell import SURE, count_shell
from runtime.scan import Scan
from tests.phantoms import ORIENTATIONS, THRESHOLD_SPEC, restore, restored_scan, threshold_result
from tests.test_kernels import seeds, speckled

shapes = st.tuples(st.integers(1, 9), st.integers(1, 8), st.integers(1, 140))


def listed(found):
    return sorted(zip(found.label, found.size, found.low.tolist(), found.high.tolist(), strict=True))


@given(seeds, shapes, st.floats(0, 1), st.booleans())
def test_slices_may_arrive_one_by_one_from_either_end(seed, shape, density, backwards):
    mask, growing = speckled(seed, shape, density**3, labels=2), np.full(shape, 7, np.uint8)
    finder = ComponentFinder(growing, backwards)
    for count, z in enumerate(range(shape[0])[:: -1 if backwards else 1], start=1):
        growing[z] = mask[z]
        finder.advance(count)
    found = finder.finish()
    assert listed(found) == listed(ComponentFinder(mask).finish())
    finder.erase(found.label == 2)
    np.testing.assert_array_equal(growing, mask == 1)


def test_the_tables_grow_for_a_mask_of_specks():
    mask = np.zeros((20, 40, 200), np.uint8)
    mask[::2, ::2, ::2] = 1
    assert ComponentFinder(mask).finish().size.tolist() == [1] * 20_000


@given(seeds, shapes, st.sampled_from(ORIENTATIONS))
def test_the_pipeline_cleans_as_clean_up_does_in_every_storage_order(seed, shape, orientation):
    expected, rule = speckled(seed, shape, 0.05), CleanUp(min_voxels=3)
    result = threshold_result(restored_scan(Scan(expected * 100, np.eye(4)), *orientation), clean_up=rule)
    (organ,) = clean_up(expected, replace(THRESHOLD_SPEC, clean_up=rule), 1)
    np.testing.assert_array_equal(result.mask, restore(expected, *orientation))
    assert replace(result.organs[0], box=None) == replace(organ, box=None)


@given(seeds, shapes, st.floats(-3, 3), st.floats(-12, 3))
def test_the_shell_is_counted_as_numpy_counts_it(seed, shape, threshold, mean):
    logits = np.random.default_rng(seed).normal(mean, 3, shape).astype(np.float32)
    count_shell(logits, np.float32(threshold), counts := np.zeros((3, *shape[1:]), np.int32))
    inside = logits > np.float32(threshold)
    across, down = np.diff(inside, axis=2, append=inside[..., -1:]), np.diff(inside, axis=1, prepend=inside[:, :1])
    np.testing.assert_array_equal(counts, np.sum([np.abs(logits) < SURE, across, down], axis=1))
