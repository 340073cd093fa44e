"""Which slices of one series make a volume."""

import numpy as np
import pytest
from pydicom import uid

from runtime import Scan, read_scan
from runtime.readers import list_volumes
from tests.dicom_series import assert_same_scan, codes, dataset_of, enhanced_of, noise_scan, save_series, series_of
from tests.test_read_choice import FIRST, SECOND, assert_offers, refusal

ONE_SPACE = {"SeriesInstanceUID": "1.2.3.4", "FrameOfReferenceUID": "1.2.3.5"}
PHILIPS_SERIES_DATA = "1.3.46.670589.11.0.0.12.2"


def without_pixels(dataset):
    del dataset.PixelData, dataset.Rows, dataset.Columns, dataset.ImagePositionPatient
    return dataset


@pytest.mark.parametrize("has_empty_pixel_data", [False, True])
def test_a_vendors_own_object_is_skipped(tmp_path, has_empty_pixel_data):
    settings = without_pixels(series_of(FIRST, **ONE_SPACE, SOPClassUID=PHILIPS_SERIES_DATA)[0])
    if has_empty_pixel_data:
        settings.add_new("PixelData", "OW", b"")
    datasets = [*series_of(FIRST, **ONE_SPACE), settings]
    save_series(datasets, tmp_path)
    for source in (tmp_path, datasets):
        assert_same_scan(scan := read_scan(source), FIRST)
        assert not scan.warnings


def test_a_cut_off_slice_of_a_private_class_is_still_refused():
    datasets = series_of(FIRST, SOPClassUID="1.3.46.670589.2.3.1.1")
    assert_same_scan(read_scan(datasets), FIRST)
    without_pixels(datasets[-1])
    assert "dataset 5 is cut short" in refusal(datasets)


def test_damage_does_not_stop_a_series_whose_uid_only_starts_alike(tmp_path):
    save_series(series_of(FIRST, SeriesInstanceUID="1.2.3.10"), tmp_path, "A")
    damaged = save_series(series_of(SECOND, SeriesInstanceUID="1.2.3.1", SeriesNumber=3), tmp_path, "B")[0]
    damaged.write_bytes(damaged.read_bytes()[: -SECOND.voxels[0].nbytes - 40])
    assert_same_scan(read_scan(tmp_path, series="1.2.3.10"), FIRST)
    assert "B0.dcm is cut short" in refusal(tmp_path, series="1.2.3.1")


@pytest.mark.parametrize("told_by", ["dimension", "echo time", "b-value"])
def test_shuffled_frames_are_split_by_their_dimensions(tmp_path, told_by):
    slices = [(z, echo, piece) for echo, scan in enumerate((FIRST, SECOND)) for z, piece in enumerate(series_of(scan))]
    slices = [slices[index] for index in np.random.default_rng(0).permutation(len(slices))]
    enhanced = enhanced_of([piece for _, _, piece in slices])
    for groups, (z, echo, _) in zip(enhanced.PerFrameFunctionalGroupsSequence, slices, strict=True):
        if told_by == "dimension":
            groups.FrameContentSequence = [dataset_of(DimensionIndexValues=[1, z + 1, echo + 1])]
        elif told_by == "echo time":
            groups.MREchoSequence = [dataset_of(EffectiveEchoTime=(2.25, 4.6)[echo])]
        else:
            groups.MRDiffusionSequence = [dataset_of(DiffusionBValue=(50, 800)[echo])]
    assert_offers(enhanced, FIRST, SECOND)
    assert_offers(save_series([enhanced], tmp_path)[0], FIRST, SECOND)


@pytest.mark.parametrize("passes", [[(0, 5), (4, 9)], [(4, 9), (0, 5)], [(0, 4), (3, 7), (6, 9)], [(0, 26), (24, 50)]])
def test_passes_that_share_their_ends_are_one_volume(passes):
    whole = noise_scan((max(stop for _, stop in passes), 4, 5))
    datasets = []
    for number, (start, stop) in enumerate(passes):
        voxels = whole.voxels.copy()
        voxels[start] += start > 0  # The same place, scanned again, differs by its noise.
        datasets += series_of(Scan(voxels, whole.affine), **ONE_SPACE, AcquisitionNumber=number)[start:stop]
    assert_same_scan(scan := read_scan(datasets), whole)
    assert codes(scan) == ["passes_joined"]


@pytest.mark.parametrize("tags", [{"ConvolutionKernel": "BONE"}, {"FrameOfReferenceUID": "1.2.3.6"}])
def test_passes_that_differ_in_kind_stay_apart(tags):
    lower = series_of(FIRST, **ONE_SPACE, AcquisitionNumber=1)[:4]
    upper = series_of(FIRST, **ONE_SPACE | tags, AcquisitionNumber=2)[3:]
    assert sorted(volume.slice_count for volume in list_volumes(lower + upper)) == [3, 4]


def test_frames_of_reference_are_kept_apart():
    datasets = series_of(FIRST, **ONE_SPACE)
    datasets[0].FrameOfReferenceUID = ""
    assert_same_scan(read_scan(datasets), FIRST)
    for z, dataset in enumerate(datasets):
        dataset.FrameOfReferenceUID = "1.2.8" if z < 4 else "1.2.9"
    assert [volume.slice_count for volume in list_volumes(datasets)] == [4, 2]


def test_a_frame_of_reference_for_each_file_is_an_anonymisers_work():
    datasets = series_of(FIRST)
    for dataset in datasets:
        dataset.FrameOfReferenceUID = uid.generate_uid()
    assert_same_scan(scan := read_scan(datasets), FIRST)
    assert codes(scan) == ["frames_of_reference_differ"]
