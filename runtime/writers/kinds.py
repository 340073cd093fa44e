"""The one table of outputs. The command's options, a batch's `--also` and `Result.save_as` all come from it."""

from dataclasses import dataclass

from runtime.support.endings import WRITABLE_VOLUME_ENDINGS


@dataclass(frozen=True, kw_only=True)
class Kind:
    """`writer` is "module:function" within this package, imported on use and called with a result and a path.

    `endings` are those that its files may have; with none, any name will do, as DICOM files often go by a bare UID.
    A batch gives it the `usual_ending`.
    """

    about: str
    writer: str
    endings: tuple[str, ...] = ()
    usual_ending: str
    needs_dicom: bool = False
    needs_voxels: bool = False
    needs_probabilities: bool = False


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
    ),
    "preview": Kind(
        about="three planes through the organ",
        writer="preview:write_preview",
        endings=(".png",),
        usual_ending=".png",
        needs_voxels=True,
    ),
    "mesh": Kind(
        about="a watertight surface in patient millimetres",
        writer="mesh:write_mesh",
        endings=(".stl",),
        usual_ending=".stl",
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
