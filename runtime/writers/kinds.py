"""The one table of outputs. The command's options, a batch's `--also` and `Result.save_as` all come from it."""

from dataclasses import dataclass

from runtime.support.endings import WRITABLE_VOLUME_ENDINGS


@dataclass(frozen=True, kw_only=True)
class Kind:
    """`writer` is "module:function" within this package, imported on use and called with a result, an open file
    and its ending. With a `folder_writer`, which takes a result and a path, any other name is that of a folder.

    `endings` are those that its files may have; with none, any name will do, as DICOM files often go by a bare UID.
    A batch, and a file object, get the `usual_ending`. Outputs `for_review` are written for a refused mask too.
    """

    about: str
    writer: str
    folder_writer: str | None = None
    endings: tuple[str, ...] = ()
    usual_ending: str
    needs_dicom: bool = False
    needs_voxels: bool = False
    needs_probabilities: bool = False
    for_review: bool = False


KINDS = {
    "mask": Kind(
        about="the mask",
        writer="volume:write_mask",
        endings=WRITABLE_VOLUME_ENDINGS,
        usual_ending=".nii.gz",
    ),
    "report": Kind(
        about="volumes, warnings and timings",
        writer="report:write_report",
        endings=(".json",),
        usual_ending=".json",
        for_review=True,
    ),
    "preview": Kind(
        about="a picture of the mask on the scan, with volumes and warnings",
        writer="preview:write_preview",
        endings=(".png",),
        usual_ending=".png",
        needs_voxels=True,
        for_review=True,
    ),
    "mesh": Kind(
        about="one watertight surface around all labels, in patient millimetres",
        writer="mesh:write_mesh",
        endings=(".stl", ".glb", ".3mf"),
        usual_ending=".stl",
    ),
    "meshes": Kind(
        about="an STL for each label, in a zip or a folder",
        writer="mesh:write_stl_zip",
        folder_writer="mesh:write_stl_folder",
        endings=(".zip",),
        usual_ending=".meshes.zip",
    ),
    "coloured_mesh": Kind(
        about="each label's surface, named and coloured, in one GLB or 3MF",
        writer="mesh:write_mesh",
        endings=(".glb", ".3mf"),
        usual_ending=".glb",
    ),
    "seg_nrrd": Kind(
        about="the mask with its labels' names and colours, for 3D Slicer",
        writer="volume:write_mask",
        endings=(".seg.nrrd",),
        usual_ending=".seg.nrrd",
    ),
    "dicom_seg": Kind(
        about="a DICOM segmentation of the source series",
        writer="dicom.seg:write_dicom_seg",
        usual_ending=".seg.dcm",
        needs_dicom=True,
    ),
    "rtstruct": Kind(
        about="a DICOM RT structure set of the source series",
        writer="dicom.rtstruct:write_rtstruct",
        usual_ending=".rt.dcm",
        needs_dicom=True,
    ),
    "dicom_sr": Kind(
        about="a DICOM report of each volume and mean intensity, which refers to the DICOM segmentation",
        writer="dicom.sr:write_dicom_sr",
        usual_ending=".sr.dcm",
        needs_dicom=True,
    ),
    "dicom_preview": Kind(
        about="the preview as a DICOM image in the source's study",
        writer="dicom.capture:write_dicom_preview",
        usual_ending=".preview.dcm",
        needs_dicom=True,
        needs_voxels=True,
    ),
    "probabilities": Kind(
        about="each voxel's probability",
        writer="volume:write_probabilities",
        endings=WRITABLE_VOLUME_ENDINGS,
        usual_ending=".probabilities.nii.gz",
        needs_probabilities=True,
    ),
    "masked": Kind(
        about="the scan with all but the organ blanked",
        writer="volume:write_masked",
        endings=WRITABLE_VOLUME_ENDINGS,
        usual_ending=".masked.nii.gz",
        needs_voxels=True,
    ),
}
