"""A SimpleITK image that the application already holds."""

import numpy as np
import SimpleITK

from runtime.errors import ScanError
from runtime.readers.guards import volume_shape
from runtime.readers.holding import OneVolume
from runtime.scan.spaces import affine_from

_MODALITY_KEY = "0008|0060"


def open_image(image: SimpleITK.Image) -> OneVolume:
    shape = volume_shape(image.GetSize(), "the SimpleITK image")
    if image.GetNumberOfComponentsPerPixel() != 1:
        raise ScanError(f"the SimpleITK image holds a {image.GetPixelIDTypeAsString()} in each voxel, not one number")
    steps = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    modality = image.GetMetaData(_MODALITY_KEY).strip() if image.HasMetaDataKey(_MODALITY_KEY) else None
    return OneVolume(
        format="SimpleITK",
        shape=shape,
        affine=affine_from(steps.T[:3, :3], image.GetOrigin()[:3]),
        # A copy, because a view would dangle once the application drops or changes its image.
        load=lambda: SimpleITK.GetArrayFromImage(image).reshape(shape),
        modality=modality or None,
    )
