"""The preview as a secondary capture, for viewers that show neither a SEG nor a structured report."""

from typing import BinaryIO

from pydicom.uid import SecondaryCaptureImageStorage

from runtime.readers.guards import quietly
from runtime.writers.dicom.instance import Instance
from runtime.writers.dicom.tags import instance_references, pixel_format, series_reference, tags
from runtime.writers.findings import Findings
from runtime.writers.preview import draw_preview


@quietly()
def write_dicom_preview(result: Findings, file: BinaryIO, _: str) -> None:
    instance = Instance(result, "dicom_preview", sop_class=SecondaryCaptureImageStorage, modality="OT")
    dataset, frames, picture = instance.dataset, instance.frames, draw_preview(result)
    dataset.update(instance.lossy_compression())
    dataset.update(instance.remarks_in("ImageComments"))
    dataset.update(
        tags(
            ImageType=["DERIVED", "SECONDARY"],
            ConversionType="WSD",
            ContentDate=instance.date,
            ContentTime=instance.time,
            Laterality="",
            PatientOrientation="",
            # This tag asks whether the picture names the patient. Only the user's note could.
            BurnedInAnnotation="YES" if result.options.note else "NO",
            SourceImageSequence=instance_references(frames),
            ReferencedSeriesSequence=[series_reference(frames)],
        )
    )
    dataset.update(pixel_format(rows=picture.height, columns=picture.width, bits=8, is_colour=True))
    dataset.add_new("PixelData", "OB", picture.tobytes())
    instance.write(file)
