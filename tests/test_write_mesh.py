"""Meshes, judged from their bytes alone."""

import io
import zipfile
from xml.etree import ElementTree

import numpy as np
import pytest
import trimesh

from runtime import Scan
from tests.many_labels import labelled_result
from tests.phantoms import ORIENTATIONS, phantom, restored_scan, threshold_result


def saved_mesh(scan, folder):
    """Each triangle's stored normal and corners."""
    threshold_result(scan).save_mesh(folder / "mesh.stl")
    data = (folder / "mesh.stl").read_bytes()
    assert not data.startswith(b"solid")
    records = np.frombuffer(data, np.uint8, offset=84).reshape(int.from_bytes(data[80:84], "little"), 50)
    vectors = records[:, :48].copy().view("<f4").reshape(-1, 4, 3).astype(float)
    return vectors[:, 0], vectors[:, 1:]


def assert_watertight(corners):
    """Each edge is walked exactly once in each direction."""
    faces = np.unique(corners.reshape(-1, 3), axis=0, return_inverse=True)[1].reshape(-1, 3)
    edges = list(zip(faces.ravel().tolist(), np.roll(faces, 1, axis=1).ravel().tolist(), strict=True))
    assert len(set(edges)) == len(edges) > 0
    assert set(edges) == {(end, start) for start, end in edges if start != end}


def enclosed_mm3(corners):
    return np.linalg.det(corners).sum() / 6


@pytest.mark.parametrize(("order", "flips"), ORIENTATIONS[::7])
def test_the_mesh_encloses_the_organ_where_it_lies(tmp_path, order, flips):
    scan = phantom()
    _, corners = saved_mesh(restored_scan(scan, order, flips), tmp_path)
    assert_watertight(corners)
    assert enclosed_mm3(corners) / 1000 == pytest.approx(np.count_nonzero(scan.voxels) * scan.voxel_ml, rel=0.002)
    centroid = np.average(corners.sum(axis=1) / 4, axis=0, weights=np.linalg.det(corners))
    np.testing.assert_allclose(centroid, scan.affine[:3] @ [*np.argwhere(scan.voxels).mean(axis=0)[::-1], 1], atol=0.1)


@pytest.mark.parametrize("handedness", [1, -1])
def test_a_ball_is_smooth_and_its_normals_point_out(tmp_path, handedness):
    affine = np.diag([handedness, 1.0, 1, 1])
    affine[:3, 3] = (-15 * handedness, -15, -15)
    ball = np.linalg.norm(np.indices((31, 31, 31)) - 15, axis=0) < 12.3
    normals, corners = saved_mesh(Scan(ball * 100, affine), tmp_path)
    centres = corners.mean(axis=1)
    radii = np.linalg.norm(centres, axis=1)
    degrees = np.degrees(np.arccos(((normals * centres).sum(axis=1) / radii).clip(max=1)))
    # Unsmoothed, they are off by 22 degrees on average.
    assert degrees.mean() < 6 and degrees.max() < 20
    np.testing.assert_allclose(radii, 12.3, atol=0.35)


@pytest.mark.parametrize(
    ("shape", "filled"), [((14, 15, 16), 0.1), ((14, 15, 16), 0.5), ((9, 8, 7), 1), ((1, 9, 9), 1)]
)
def test_specks_holes_and_the_scans_edge_leave_no_gap(tmp_path, shape, filled):
    voxels = (np.random.default_rng(1).random(shape) < filled) * 100
    normals, corners = saved_mesh(Scan(voxels, phantom().affine), tmp_path)
    assert_watertight(corners)
    assert enclosed_mm3(corners) > 0
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1, atol=1e-5)


def test_an_empty_mask_has_no_triangles(tmp_path):
    assert len(saved_mesh(Scan(np.zeros((4, 5, 6)), np.eye(4)), tmp_path)[1]) == 0


def ellipsoid(spacing, radii=(60, 45, 35)):
    x, y, z = (np.arange(-radius - 2.3 * mm, radius + 2 * mm, mm) for radius, mm in zip(radii, spacing, strict=True))
    inside = (z[:, None, None] / radii[2]) ** 2 + (y[:, None] / radii[1]) ** 2 + (x / radii[0]) ** 2 < 1
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = x[0], y[0], z[0]
    return labelled_result(Scan(inside, affine), inside, {1: "liver"})


def loaded(data, kind="stl"):
    return trimesh.load(io.BytesIO(data), kind)


@pytest.mark.parametrize("spacing", [(0.7, 0.7, 5), (1.4, 4, 1.4), (0.8, 0.8, 0.6), (3, 3, 3)])
def test_slices_leave_no_terraces(spacing):
    result = ellipsoid(spacing)
    mesh = loaded(result.to_bytes("mesh"))
    true_normals = trimesh.unitize(mesh.triangles_center / np.square((60, 45, 35)))
    degrees = np.degrees(np.arccos((mesh.face_normals * true_normals).sum(axis=1).clip(max=1)))
    # The treads and risers of terraces are off by 20 to 60 degrees.
    assert np.average(degrees, weights=mesh.area_faces) < 4
    assert mesh.area_faces[degrees > 15].sum() < 0.002 * mesh.area
    assert mesh.is_watertight and mesh.volume / 1000 == pytest.approx(result.volumes_ml["liver"], rel=0.002)
    np.testing.assert_allclose(mesh.center_mass, 0, atol=0.3)


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_keeps_its_volume(seed):
    random = np.random.default_rng(seed)
    mask = np.zeros((12, 40, 40), np.uint8)
    mask[6:] = random.choice([0, 5, 6], (6, 40, 40), p=(0.5, 0.45, 0.05))
    mask[0, 0, 0], mask[1, 3, 2:30], mask[3], mask[4:6, 5:7, 5:7] = 1, 2, 3, 4
    scan = Scan(mask, np.diag([*random.uniform(0.3, 5, 3) * random.choice([-1, 1], 3), 1]))
    result = labelled_result(scan, mask, {value: f"shape{value}" for value in range(1, 7)})
    archive = zipfile.ZipFile(io.BytesIO(result.to_bytes("meshes")))
    for name, millilitres in result.volumes_ml.items():
        mesh = loaded(archive.read(f"{name}.stl"))
        assert mesh.is_watertight and mesh.volume / 1000 == pytest.approx(millilitres, rel=0.01)


def test_a_large_net_of_fine_threads_is_not_lost():
    mask = np.zeros((36, 36, 160), np.uint8)
    mask[::3, ::3] = 1
    mesh = loaded(labelled_result(Scan(mask, np.diag([0.5, 0.5, 0.5, 1])), mask, {1: "threads"}).to_bytes("mesh"))
    assert mesh.body_count == 144 and mesh.volume == pytest.approx(mask.sum() / 8, rel=0.01)


def test_each_label_gets_a_file_of_its_own_whatever_its_name(tmp_path):
    names = dict(enumerate(["liver", "Liver", "../up", "CON", "肝臓", "?", "absent"], start=1))
    mask = np.arange(7, dtype=np.uint8).reshape(1, 1, 7)
    result = labelled_result(Scan(mask, np.eye(4)), mask, names)
    result.save_meshes(folder := tmp_path / "meshes")
    files = {"liver.stl", "Liver_2.stl", "up.stl", "CON_4.stl", "肝臓.stl", "label.stl"}
    assert {path.name for path in tmp_path.rglob("*.stl")} == files == {path.name for path in folder.iterdir()}
    assert set(zipfile.ZipFile(io.BytesIO(result.to_bytes("meshes"))).namelist()) == files

    result.with_mask(mask * (mask != 1)).save_meshes(folder)
    assert (folder / "liver.stl").stat().st_size == 84 < (folder / "up.stl").stat().st_size


def test_a_glb_stands_upright_in_metres_and_a_3mf_lies_as_the_stl_does():
    scan = phantom()
    result = labelled_result(scan, scan.voxels > 0, {1: 'a<b>&"c'})
    stl, scene = loaded(result.to_bytes("mesh")), loaded(result.to_bytes("mesh", ".glb"), "glb")
    left, back, up = stl.center_mass
    np.testing.assert_allclose(scene.to_mesh().center_mass * 1000, (left, up, -back), atol=0.01)
    assert scene.to_mesh().volume * 1e9 == pytest.approx(stl.volume, rel=1e-4)

    model = ElementTree.fromstring(
        zipfile.ZipFile(io.BytesIO(result.to_bytes("mesh", ".3mf"))).read("3D/3dmodel.model")
    )
    points, faces = (
        [list(each.attrib.values()) for each in model.findall(f".//{{*}}{tag}")] for tag in ("vertex", "triangle")
    )
    printed = trimesh.Trimesh(np.array(points, float), np.array(faces, int))
    assert printed.is_volume and model.find(".//{*}object").get("name") == 'a<b>&"c'
    np.testing.assert_allclose([printed.volume, *printed.center_mass], [stl.volume, *stl.center_mass], rtol=1e-4)
