"""The one instance of a new series in the source's study: its common tags, and its file."""

import io
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import BinaryIO

from pydicom import Dataset, FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import UID, ExplicitVRLittleEndian, generate_uid

from runtime.readers.dicom.tags import text
from runtime.segmentation import Organ
from runtime.support import software
from runtime.writers.dicom.encoding import Encoder
from runtime.writers.dicom.patient import patient_and_study
from runtime.writers.dicom.source import source_header
from runtime.writers.dicom.tags import add_verbatim, algorithm_name, tags
from runtime.writers.dicom.uids import uids_of
from runtime.writers.dicom.wording import TEXT_LIMITS, character_set, fit_text, fitted, spelled
from runtime.writers.findings import Findings

SERIES_NUMBERS = {"dicom_seg": 9001, "rtstruct": 9002, "dicom_sr": 9003, "dicom_preview": 9004}
LOSSY_DETAILS = ("LossyImageCompressionRatio", "LossyImageCompressionMethod")


class Instance:
    """Writers add their own tags to `dataset`, and then call `write`."""

    def __init__(self, result: Findings, kind: str, *, sop_class: UID, modality: str) -> None:
        self.frames = source_header(result.scan).frames
        self._result, self._copied = result, patient_and_study(self.frames[0].instance)
        self._charset = character_set(self.frames[0].instance, self._copied, _own_texts(result))
        options, uids, now = result.options, uids_of(result, kind), datetime.now()
        self.date, self.time = f"{now:%Y%m%d}", f"{now:%H%M%S}"
        self.dataset = tags(
            SOPClassUID=sop_class,
            SOPInstanceUID=uids.instance,
            InstanceNumber=1,
            InstanceCreationDate=self.date,
            InstanceCreationTime=self.time,
            Modality=modality,
            SeriesInstanceUID=uids.series,
            SeriesNumber=SERIES_NUMBERS[kind] if options.series_number is None else options.series_number,
            SeriesDate=self.date,
            SeriesTime=self.time,
            SeriesDescription=self.marked(options.series_description or algorithm_name(result)),
            Manufacturer=software.NAME,
            ManufacturerModelName=software.NAME,
            DeviceSerialNumber="none",
            SoftwareVersions=software.VERSION,
        )

    @property
    def remarks(self) -> list[str]:
        """The caveats, and the user's note."""
        return [*self._result.caveat_lines, *filter(None, [self._result.options.note])]

    def remarks_in(self, keyword: str) -> Dataset:
        return _lines(keyword, self.remarks)

    def remarks_on(self, organ: Organ, keyword: str) -> Dataset:
        return _lines(keyword, self._result.caveat_lines_for(organ))

    def marked(self, title: str) -> str:
        return self._result.marked(fitted(spelled(title, self._charset), "LO"), TEXT_LIMITS["LO"])

    def frame_of_reference(self) -> Dataset:
        source = self.frames[0].instance
        # Where an anonymiser removed it, every output of this series gets the same stand-in.
        uid = source.get("FrameOfReferenceUID") or generate_uid(entropy_srcs=[source.SeriesInstanceUID])
        return tags(FrameOfReferenceUID=uid, PositionReferenceIndicator=text(source, "PositionReferenceIndicator"))

    def lossy_compression(self) -> Dataset:
        """What is derived from lossy images must say so."""
        lossy = [frame.instance for frame in self.frames if text(frame.instance, "LossyImageCompression") == "01"]
        dataset = tags(LossyImageCompression="01" if lossy else "00")
        for keyword in LOSSY_DETAILS:
            if lossy and (value := text(lossy[0], keyword)):
                add_verbatim(dataset, keyword, value)
        return dataset

    def write(
        self, file: BinaryIO, syntax: UID = ExplicitVRLittleEndian, bulk: Mapping[str, Iterable[bytes]] | None = None
    ) -> None:
        """`bulk` has the large elements by keyword, each already encoded, in pieces that are written as they come."""
        dataset, encoder = self.dataset, Encoder(syntax, self._charset)
        fit_text(dataset, self._charset)
        dataset.update(self._copied)
        if self._charset:
            dataset.update(tags(SpecificCharacterSet=self._charset.split("\\")))
        file.write(_file_header(dataset, syntax))
        start = 0
        for tag, pieces in sorted((Tag(keyword), pieces) for keyword, pieces in (bulk or {}).items()):
            file.write(encoder.dataset(dataset[start:tag]))
            for piece in pieces:
                file.write(piece)
            start = tag
        file.write(encoder.dataset(dataset[start:]))


def _lines(keyword: str, lines: list[str]) -> Dataset:
    return tags(**{keyword: "\r\n".join(lines)}) if lines else Dataset()


def _own_texts(result: Findings) -> list[str]:
    options, labels = result.options, result.labels.values()
    meanings = [code.meaning for label in labels for code in (label.code, label.site) if code]
    chosen = [options.series_description or "", options.note or ""]
    return [result.model_name, *result.caveat_lines, *(label.name for label in labels), *meanings, *chosen]


def _file_header(dataset: Dataset, syntax: UID) -> bytes:
    """The preamble and the file's meta information."""
    empty, buffer = Dataset(), io.BytesIO()
    meta = tags(
        MediaStorageSOPClassUID=dataset.SOPClassUID,
        MediaStorageSOPInstanceUID=dataset.SOPInstanceUID,
        TransferSyntaxUID=syntax,
    )
    empty.file_meta = FileMetaDataset(meta)
    empty.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()
