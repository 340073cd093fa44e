"""The preview as a secondary capture, for viewers that show neither a SEG nor a structured report."""

from typing import BinaryIO

from pydicom.uid import SecondaryCaptureImageStorage

from runtime.readers.guards import quietly
from runtime.writers.dicom.instance import Instance
from runtime.writers.dicom.tags import instance_references, tags
from runtime.writers.findings import Findings
from runtime.writers.preview import draw_preview


@quietly()
def write_dicom_preview(result: Findings, file: BinaryIO, _: str) -> None:
    instance = Instance(result, "dicom_preview", sop_class=SecondaryCaptureImageStorage, modality="OT")
    dataset, frames, picture = instance.dataset, instance.frames, draw_preview(result)
    source_series = tags(
        SeriesInstanceUID=frames[0].instance.SeriesInstanceUID, ReferencedInstanceSequence=instance_references(frames)
    )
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
            ReferencedSeriesSequence=[source_series],
            Rows=picture.height,
            Columns=picture.width,
            SamplesPerPixel=3,
            PhotometricInterpretation="RGB",
            PlanarConfiguration=0,
            PixelRepresentation=0,
            BitsAllocated=8,
            BitsStored=8,
            HighBit=7,
        )
    )
    dataset.add_new("PixelData", "OB", picture.tobytes())
    instance.write(file)
