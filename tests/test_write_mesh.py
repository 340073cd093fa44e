"""Meshes, judged from the bytes of the STL alone."""

import numpy as np
import pytest

from runtime import Scan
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
    assert enclosed_mm3(corners) / 1000 == pytest.approx(np.count_nonzero(scan.voxels) * scan.voxel_ml, rel=0.02)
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
