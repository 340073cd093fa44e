"""Choosing series by their headers."""

import random

import pytest

from runtime.batch.rules import SeriesRules
from runtime.readers.description import Identifiers, VolumeInfo


def series(mm=2.0, length=400, study="1.2", patient="A", **facts):
    usual = {"format": "DICOM", "orientation": "axial", "modality": "CT", "description": "Abdomen [PV] B30f"}
    return VolumeInfo(
        size=(512, 512, round(length / mm)),
        spacing=(0.7, 0.7, mm),
        identifiers=Identifiers(patient_id=patient, study_uid=study),
        **usual | facts,
    )


def codes(volumes, **rules):
    return [objection and objection.code for objection in SeriesRules(**rules).objections(volumes)]


@pytest.mark.parametrize(
    ("volume", "rules", "code"),
    [
        (series(), {}, None),
        (series(is_scout=True), {}, "scout"),
        (series(), {"modalities": ["mr", "ct"]}, None),
        (series(modality="PT"), {"modalities": ["CT"]}, "other_modality"),
        (series(modality=None), {"modalities": ["CT"]}, None),
        (series(), {"descriptions": ["lung", "ABDOMEN*b3?f"]}, None),
        (series(), {"descriptions": ["[pv]"]}, None),
        (series(), {"descriptions": ["[ab]"]}, "other_description"),
        (series(description=""), {"descriptions": ["abdomen"]}, "other_description"),
        (series(), {"descriptions": ["abdomen"], "not_descriptions": ["b30"]}, "other_description"),
        (series(5.001), {"max_thickness": 5}, None),
        (series(10, slice_thickness=1), {"max_thickness": 5}, "too_thick"),
        (series(3, slice_thickness=6), {"max_thickness": 5}, "too_thick"),
        (series(0.5), {"min_thickness": 0.6}, "too_thin"),
        (series(0.5, format="NIfTI"), {"max_thickness": 0.6}, "too_thick"),
    ],
)
def test_each_rule(volume, rules, code):
    assert codes([volume], **rules) == [code]


@pytest.mark.parametrize(
    "worse",
    [
        series(5),
        series(0.5, length=60),
        series(1, is_derived=True),
        series(1, units="MGML"),
        series(1, problem="a slice is cut short"),
        series(orientation="coronal", series_number=1),
        series(series_number=4),
    ],
)
def test_the_best_of_a_study_in_either_order(worse):
    best = series(length=380, series_number=3)
    assert codes([best, worse], best_of_study=True) == [None, "not_best"]
    assert codes([worse, best], best_of_study=True) == ["not_best", None]


def test_each_study_and_modality_keeps_one_of_those_that_pass():
    draw = random.Random(0)
    kinds = [(study, patient, modality) for study in ("1", "2") for patient in "AB" for modality in ("CT", "MR")]
    volumes = [
        series(mm, draw.uniform(50, 500), study, patient, modality=modality)
        for study, patient, modality in kinds
        for mm in (0.5, 1, 3, 5)
    ]
    draw.shuffle(volumes)
    found = codes(volumes, best_of_study=True, min_thickness=1)
    chosen = [volume for volume, code in zip(volumes, found, strict=True) if not code]
    assert sorted((v.identifiers.study_uid, v.identifiers.patient_id, v.modality) for v in chosen) == sorted(kinds)
    assert all(volume.spacing[2] >= 1 for volume in chosen)


def test_volumes_without_a_study_are_no_rivals():
    assert codes([series(study=""), series(5, study="")], best_of_study=True) == [None, None]
