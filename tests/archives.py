"""Folders of scans, and a model file whose right answer is known."""

import csv
from dataclasses import replace

import nibabel
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from runtime import read_scan
from runtime.cli import main
from runtime.model.file import INPUT, OUTPUT, pack
from runtime.model.spec import Slabs
from tests.phantoms import THRESHOLD_SPEC, phantom


def save_threshold_model(path, level=0.5, **changes):
    """It marks the voxels over 100 times `level`, in any modality, and can stream. `changes` are to its spec."""
    slab, logits = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, 1, "z", "y", "x"]) for n in (INPUT, OUTPUT))
    offset = numpy_helper.from_array(np.array(-level, np.float32), "offset")
    nodes = [helper.make_node("Relu", [INPUT], ["bright"]), helper.make_node("Add", ["bright", "offset"], [OUTPUT])]
    graph = helper.make_graph(nodes, "threshold", [slab], [logits], [offset])
    onnx = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    spec = replace(THRESHOLD_SPEC, **{"modality": "any", "slabs": Slabs(4, 4, any_depth=True)} | changes)
    probe = np.random.default_rng(0).random((4, 16, 16), np.float32)
    weights, graphs = {"unused": np.zeros(1)}, {"fp32": onnx, "fp16": onnx}
    path.write_bytes(pack(spec, "A threshold.", {}, weights, graphs, {}, 4, (probe, probe[None] - level)))
    return path


def numbered_scan(number):
    """Each number has its own shape, so a mask shows which scan it came from."""
    return phantom((6, 12, 10 + number))


def save_nifti(scan, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(scan.voxels.T, np.diag([-1, -1, 1, 1]) @ scan.affine), path)
    return path


def correct(mask):
    """Rub out one voxel as an editor would, and return the millilitres that are left."""
    image = nibabel.load(mask, mmap=False)
    voxels = np.asarray(image.dataobj).astype(np.int16)
    voxels.flat[np.flatnonzero(voxels)[:1]] = 0
    nibabel.save(nibabel.Nifti1Image(voxels, image.affine), mask)
    return round(np.count_nonzero(voxels) * abs(np.linalg.det(image.affine)) / 1000, 3)


def batch(folder, model, out, *more):
    return main(list(map(str, ["batch", folder, "--model", model, "-o", out, *more])))


def outputs(folder):
    """Each scan's files, with their bytes and dates."""
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("*.slabseg-*.*")}


def table(folder, name="volumes.csv"):
    with (folder / name).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def statuses(folder):
    return {row["scan"]: row["status"] for row in table(folder)}


def assert_mask_of(scan, row, folder):
    assert row["status"] == "done", row
    np.testing.assert_array_equal(read_scan(folder / row["mask"]).voxels, scan.voxels > 50)
    assert abs(float(row["bright_ml"]) - (scan.voxels > 50).sum() * scan.voxel_ml) < 1e-3
