"""A dataset.json is read as it is meant, or its fault is named before training."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from export.errors import TrainingError
from export.labelled.dataset import Dataset
from export.labelled.description import modality_of
from runtime import read_scan
from tests.labelled import describe, make_ct_data, make_data, options, save
from train import fit

PLAIN = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1}}


def opened(folder, description):
    (folder / "dataset.json").write_text(description if isinstance(description, str) else json.dumps(description))
    return Dataset.open(folder)


@pytest.mark.parametrize(
    ("modality", "names"),
    [
        ("CT", ["ct", " CT ", "CTA", "CECT", "ct_arterial", "Portal venous CT", "CTPA", "NCCT"]),
        ("MR", ["MRI", "T1ce", "t2-FLAIR", "DWI", "cine MRI", "ADC"]),
        (None, ["CBCT", "CONE-BEAM CT", "PET", "PET/CT", "OCT", "SPECT", "ZSCORE"]),
    ],
)
def test_a_channels_name_gives_its_modality(modality, names):
    assert [modality_of(name) for name in names] == [modality or name for name in names]


@pytest.mark.parametrize(
    "labels",
    [{"Background": 0, "liver": 1.0}, {"liver": "1"}, {"liver": [1]}, {"0": "background", "1": "liver "}],
)
def test_ways_to_write_one_label(tmp_path, labels):
    assert opened(tmp_path, PLAIN | {"labels": labels}).labels == {1: "liver"}


def test_keys_are_read_in_any_case(tmp_path):
    dataset = opened(tmp_path, {"Channel Names": {"0": "CT"}, "LABELS": {"liver": 1}, "Patients": {"a": 7, "b": "7"}})
    assert (dataset.modality, dataset.labels, dataset.patients) == ("CT", {1: "liver"}, {"a": "7", "b": "7"})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": {"liver": 1, "Ignore": 2}}, "partly labelled"),
        ({"labels": {"liver": 1.5}}, "the value 1.5"),
        ({"labels": {"1.5": "liver"}}, "the value 1.5"),
        ({"labels": {"liver": True}}, "the value True"),
        ({"labels": {"liver": -1}}, "the value -1"),
        ({"labels": {"liver": [1, 2], "tumour": 2}}, "region"),
        ({"labels": {"liver": 0, "background": 1}}, "it must be 0"),
        ({"labels": {"liver": 1, "spleen": 1}}, "of its own"),
        ({"labels": {"background": 0}}, "1 to 255 labels"),
        ({"channel_names": {"0": "CT", "2": "PET"}}, "number its channels"),
        ({"patient_ids": {"case0": "a"}}, 'name it "patients"'),
        ({"patients": {"a": ["case0", "case1"]}}, "from each case to its patient"),
        ('{"channel_names": {"0": "CT"}, "labels": {"rib": 1, "rib": 2}}', '"rib" is given twice'),
    ],
)
def test_what_cannot_be_read_as_meant_is_named(tmp_path, change, cause):
    with pytest.raises(TrainingError, match=cause):
        opened(tmp_path, change if isinstance(change, str) else PLAIN | change)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.sampled_from(["0", "1", "CT", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["0", "1", "a"]), inner, max_size=3),
    max_leaves=5,
)


@given(field=st.sampled_from(["labels", "channel_names", "patients"]), value=JSON)
def test_any_json_gives_whole_labels_or_a_refusal(tmp_path_factory, field, value):
    try:
        dataset = opened(tmp_path_factory.mktemp("any"), PLAIN | {field: value})
    except TrainingError as error:
        assert "dataset.json" in str(error)
    else:
        assert dataset.labels and all(type(value) is int and value > 0 for value in dataset.labels)


def test_a_ct_that_is_not_in_hounsfield_units_is_named_before_training(tmp_path, capsys):
    data = make_ct_data(tmp_path / "data")
    path = data / "imagesTr/case2_0000.nii.gz"
    save(read_scan(path).voxels + 1024, path)
    assert fit.main(options(data, tmp_path / "run")) == 1
    message = capsys.readouterr().err
    assert "case2" in message and "Hounsfield" in message and not (tmp_path / "run").exists()


def test_a_file_of_a_channel_that_is_not_declared_or_is_missing_is_named(tmp_path):
    data = make_data(tmp_path / "data")
    (data / "imagesTr/case0_0001.nii.gz").touch()
    with pytest.raises(TrainingError, match=r"case0_0001\.nii\.gz has no counterpart"):
        Dataset.open(data).cases()
    describe(data, channel_names={"0": "T1", "1": "T2"})
    with pytest.raises(TrainingError, match="case1_0001 is missing"):
        Dataset.open(data).cases()
