"""What an imported model cannot know, or says differently from ours."""

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.model.patches import Patches
from runtime.model.spec import ModelSpec
from runtime.pipeline.patches.orientation import orientation_of
from runtime.scan import Scan
from runtime.scan.headers import DicomHeader

REMEDY = "import it again with --orientation or --training-scan"
NESTED = Caveat(
    "nested_regions",
    "this model's regions may overlap, and a voxel has only the last: each volume leaves out the regions after it",
)


def patch_caveats(scan: Scan, spec: ModelSpec) -> list[Caveat]:
    """Raises where the model could swap this scan's sides."""
    patches = spec.patches
    assert patches
    caveats = [] if patches.orientation else [_assumed_orientation(scan, spec.name, patches)]
    if any(part.activation == "sigmoid" and len(set(part.values) - {0}) > 1 for part in patches.parts):
        caveats.append(NESTED)
    return caveats


def _assumed_orientation(scan: Scan, name: str, patches: Patches) -> Caveat:
    """A model that takes files as they are stored knows only the order of its training files, which were no DICOM."""
    # Averaging over every mirror image gives the same mask whichever way the axes run.
    ignores_flips = all(len(part.window.mirror) == 3 for part in patches.parts)
    if isinstance(scan.header, DicomHeader) and not ignores_flips:
        raise ScanError(
            f"the {name} model does not record the orientation of its training files, so a DICOM series could have"
            f" its left and right swapped: {REMEDY}"
        )
    return Caveat(
        "orientation_assumed",
        f"the {name} model's training files are assumed to have this scan's orientation, {orientation_of(scan)};"
        f" if not, the mask may be wrong or swap left and right: {REMEDY}",
    )
