"""Codes, sides and colours: the table that ships, a user's own, and their sameness in every output."""

import io
import json
import zipfile
from xml.etree import ElementTree

import highdicom
import nrrd
import numpy as np
import pytest
import trimesh
from PIL import Image
from pydicom.sr.codedict import codes

from runtime import OutputError, read_scan
from runtime.writers.label_table import Code, Label, read_label_table
from runtime.writers.labels import ANATOMY, CATEGORY_CODES, SIDE_CODES, TISSUE, describe
from tests.dicom_series import series_of
from tests.many_labels import example_with_117_labels, labelled_result
from tests.phantoms import phantom
from tests.test_write_dicom import read_back

# DICOM's context groups, which pydicom holds, lack these.
BEYOND_PYDICOM = ("rib_", "gluteus_", "autochthon", "iliopsoas", "vertebrae_S1", "portal_vein_and_")
TABLE = "name,code,meaning,side,colour\nLäsion,4147007,Mass,left,#102030\nkidney,,,,00FF00\n"


def has_right_check_digit(code):
    """Verhoeff's check, in the symmetries of a pentagon. It catches any one wrong digit, and any two swapped."""
    total = 0
    for place, digit in enumerate(map(int, reversed(code))):
        for _ in range(place % 8):
            digit = (1, 5, 7, 6, 2, 8, 3, 0, 9, 4)[digit]
        total = (total + (digit if total < 5 else -digit)) % 5 + 5 * ((total < 5) != (digit < 5))
    return total == 0


def test_every_code_is_snomeds():
    known = {(code.value, code.meaning) for code in codes.SCT.concepts.values()}
    for row in read_label_table(ANATOMY):
        for code in filter(None, (row.code, row.site)):
            assert has_right_check_digit(code.value) and not has_right_check_digit(str(int(code.value) + 10))
            assert (code.value, code.meaning) in known or row.name.startswith(BEYOND_PYDICOM), row
    assert {(code.value, code.meaning) for code in (*CATEGORY_CODES.values(), *SIDE_CODES.values())} <= known


def test_totalsegmentators_labels_are_all_told_apart(shared):
    labels = describe(example_with_117_labels(shared)[2]).values()
    assert len(labels) == len({(label.code, label.side) for label in labels}) == 117
    assert len({label.colour for label in labels}) == 117
    for label in labels:
        assert label.code != TISSUE
        assert label.side == next((side for side in ("left", "right") if side in label.name.split("_")), None)


@pytest.mark.parametrize(
    ("name", "meaning", "side"),
    [
        ("Right Kidney", "Kidney", "right"),
        ("left-adrenal gland", "Adrenal gland", "left"),
        ("rib_right_12", "Twelfth rib", "right"),
        ("vertebrae_L1", "L1 vertebra", None),
        ("bright", "Tissue", None),
        ("left_right_shunt", "Tissue", None),
        ("left thing", "Tissue", "left"),
    ],
)
def test_a_name_is_known_however_it_is_written(name, meaning, side):
    (label,) = describe({7: name}).values()
    assert (label.name, label.code.meaning, label.side) == (name, meaning, side)


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        "\ufeff" + TABLE.replace(",", ";").replace("\n", "\r\n"),
        TABLE.replace("\n", ",remarks\n"),
        "Our labels\n\n" + TABLE.replace(",", " , ") + ",,\n",
    ],
)
def test_a_users_table_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_label_table(tmp_path / "labels.csv") == (
        Label("Läsion", Code("4147007", "SCT", "Mass"), side="left", colour=(16, 32, 48)),
        Label("kidney", colour=(0, 255, 0)),
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "needs a header"),
        (TABLE.encode("cp1252"), "not UTF-8"),
        (b"name,hue\n", "line 1: beside the names"),
        (b"name,code,coluor\n", "is it 'colour'"),
        (b"name,code\nliver,1.02E+07\n", "line 2: '1.02E.07' is no SNOMED"),
        (b"name,colour\nliver,red\n", "no colour"),
        (b"name,colour\nliver,255,0,0\n", "more cells"),
        (b"name,side\nliver,both\n", "none of left, right"),
        (b"name,side\nliver,left\nLiver,right\n", "line 3: 'Liver' has a row already"),
        (b"name\n" + b"a\n" * 2**20, "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_table_is_refused_with_its_line(tmp_path, content, cause):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(OutputError, match=cause):
        read_label_table(tmp_path / "labels.csv")


def test_a_label_is_the_same_in_every_output(tmp_path):
    (tmp_path / "labels.csv").write_text(TABLE, "utf-8")
    scan, names = read_scan(series_of(phantom())), {4: "Läsion", 6: "spleen", 9: "kidney_right"}
    mask = np.where(scan.voxels > 0, 4, 0)
    mask[10:][mask[10:] > 0] = 9
    result = labelled_result(scan, mask, names).with_options(label_table=read_label_table(tmp_path / "labels.csv"))
    result.save_seg_nrrd(tmp_path / "mask.seg.nrrd")
    voxels, slicer = nrrd.read(str(tmp_path / "mask.seg.nrrd"), index_order="C")
    np.testing.assert_array_equal(voxels, mask)
    seg, rtstruct = highdicom.seg.segread(io.BytesIO(result.to_bytes("dicom_seg"))), read_back(result, "rtstruct")
    glb = trimesh.load(io.BytesIO(result.to_bytes("coloured_mesh")), "glb").geometry
    model = ElementTree.fromstring(
        zipfile.ZipFile(io.BytesIO(result.to_bytes("mesh", ".3mf"))).read("3D/3dmodel.model")
    )
    printed = {base.get("name"): base.get("displaycolor").lower() for base in model.findall(".//{*}base")}
    report, picture = (
        json.loads(result.to_bytes("report"))["labels"],
        Image.open(io.BytesIO(result.to_bytes("preview"))),
    )
    assert set(glb) == set(printed) == {"Läsion", "kidney_right"} and "Segment2_Name" not in slicer
    assert "Segment0_Name:=Läsion\n".encode() in result.to_bytes("seg_nrrd")

    expected = [(1, 4, codes.SCT.Mass, codes.SCT.Left, "#102030"), (3, 9, codes.SCT.Kidney, codes.SCT.Right, "#00ff00")]
    for index, (number, value, code, side, colour) in enumerate(expected):
        name, rgb, segment = names[value], tuple(bytes.fromhex(colour[1:])), seg.SegmentSequence[number - 1]
        assert (report[name]["code"]["value"], report[name]["colour"], printed[name]) == (code.value, colour, colour)
        assert report[name]["side"] == side.meaning.lower()
        identified = rtstruct.RTROIObservationsSequence[number - 1].RTROIIdentificationCodeSequence
        for (kind,) in (segment.SegmentedPropertyTypeCodeSequence, identified):
            assert (kind.CodeValue, kind.SegmentedPropertyTypeModifierCodeSequence[0].CodeValue) == (
                code.value,
                side.value,
            )
        lab = highdicom.color.CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue)
        np.testing.assert_allclose(lab.to_rgb(clip=True), rgb, atol=1)
        assert tuple(rtstruct.ROIContourSequence[number - 1].ROIDisplayColor) == rgb
        assert slicer[f"Segment{index}_LabelValue"] == str(value)
        assert f"~SCT^{code.value}^{code.meaning}~SCT^{side.value}^" in slicer[f"Segment{index}_Tags"]
        np.testing.assert_allclose(np.array(slicer[f"Segment{index}_Color"].split(), float) * 255, rgb, atol=0.01)
        linear = glb[name].visual.material.baseColorFactor[:3]
        np.testing.assert_allclose(linear, 255 * np.divide(rgb, 255) ** 2.2, atol=2)
        assert (np.array(picture) == rgb).all(axis=2).sum() > 500
