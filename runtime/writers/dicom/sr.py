"""Each label's volume and mean intensity as a structured report (TID 1500), which refers to the result's SEG."""

from typing import BinaryIO

from highdicom import sr
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import ComprehensiveSRStorage, SegmentationStorage

from runtime.readers.guards import quietly
from runtime.segmentation import Organ
from runtime.support import software
from runtime.writers.dicom.instance import Instance
from runtime.writers.dicom.seg import segment_numbers
from runtime.writers.dicom.tags import algorithm_name, algorithm_parameters, instance_references, tags
from runtime.writers.dicom.uids import Uids, derived_uid, uids_of
from runtime.writers.dicom.wording import fitted
from runtime.writers.findings import Findings
from runtime.writers.label_table import Code

MILLILITRE = sr.CodedConcept("mL", "UCUM", "milliliter")
QUALITATIVE_EVALUATIONS = sr.CodedConcept("C0034375", "UMLS", "Qualitative Evaluations")
DECIMALS = 4


@quietly()
def write_dicom_sr(result: Findings, file: BinaryIO, _: str) -> None:
    instance = Instance(result, "dicom_sr", sop_class=ComprehensiveSRStorage, modality="SR")
    dataset, seg = instance.dataset, uids_of(result, "dicom_seg")
    groups = [_group(result, instance, organ, seg) for organ in result.found]
    nothing = sr.TrackingIdentifier(uid=derived_uid(seg.instance, 0), identifier="nothing was found")
    (report,) = sr.MeasurementReport(
        observation_context=_observer(),
        procedure_reported=codes.LN.CTUnspecifiedBodyRegion if result.is_ct else codes.SCT.ImagingProcedure,
        imaging_measurements=groups or [sr.MeasurementsAndQualitativeEvaluations(tracking_identifier=nothing)],
    )
    if instance.remarks:
        evaluations = sr.ContainerContentItem(QUALITATIVE_EVALUATIONS, relationship_type="CONTAINS")
        evaluations.ContentSequence = sr.ContentSequence(list(map(_comment, instance.remarks)))
        report.ContentSequence.append(evaluations)
    for element in report.iterall():
        if element.keyword == "ContinuityOfContent":
            element.value = "SEPARATE"  # Viewers would run the items together as one sentence.
    dataset.update(report)
    dataset.update(
        tags(
            ContentDate=instance.date,
            ContentTime=instance.time,
            CompletionFlag="COMPLETE",
            VerificationFlag="UNVERIFIED",
            PreliminaryFlag="PRELIMINARY",
            ReferencedPerformedProcedureStepSequence=[],
            PerformedProcedureCodeSequence=[],
            CurrentRequestedProcedureEvidenceSequence=[_evidence(instance, seg)],
        )
    )
    instance.write(file)


def _observer() -> sr.ObservationContext:
    device = sr.DeviceObserverIdentifyingAttributes(uid=derived_uid(software.NAME), name=software.NAME)
    return sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device))


def _group(
    result: Findings, instance: Instance, organ: Organ, seg: Uids
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    label = result.labels[organ.value]
    segment = sr.ReferencedSegment(
        sop_class_uid=SegmentationStorage,
        sop_instance_uid=seg.instance,
        segment_number=segment_numbers(result)[organ.value],
        source_series=sr.SourceSeriesForSegmentation(instance.frames[0].instance.SeriesInstanceUID),
    )
    site = sr.FindingSite(_concept(label.site or label.code), _concept(label.side_code) if label.side_code else None)
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        tracking_identifier=sr.TrackingIdentifier(uid=derived_uid(seg.instance, organ.value), identifier=organ.name),
        referenced_segment=segment,
        finding_category=_concept(label.category),
        finding_type=_concept(label.code),
        finding_sites=[site],
        algorithm_id=sr.AlgorithmIdentification(
            algorithm_name(result), software.VERSION, parameters=[algorithm_parameters(result)]
        ),
        measurements=_measurements(result, organ),
    )
    # A viewer may list the groups and nothing else.
    group[0].ContentSequence.extend(map(_comment, result.caveat_lines_for(organ)))
    return group


def _measurements(result: Findings, organ: Organ) -> list[sr.Measurement]:
    volume = sr.Measurement(codes.SCT.Volume, round(organ.voxels * result.scan.voxel_ml, DECIMALS + 2), MILLILITRE)
    if (mean := result.mean_intensities[organ.name]) is None:
        return [volume]
    if result.is_ct and result.scan.units in (None, "HU"):
        name, unit = codes.DCM.AttenuationCoefficient, codes.UCUM.HounsfieldUnit
    elif (result.scan.modality or result.models[0].spec.modality) == "MR":
        name, unit = codes.DCM.MRSignalIntensity, codes.UCUM.ArbitraryUnit
    else:
        name, unit = sr.CodedConcept("INTENSITY", "99SLABSEG", "Voxel value"), codes.UCUM.ArbitraryUnit
    return [volume, sr.Measurement(name, round(mean, DECIMALS), unit, derivation=codes.SCT.Mean)]


def _concept(code: Code) -> sr.CodedConcept:
    return sr.CodedConcept(code.value, code.scheme, fitted(code.meaning, "LO"))


def _comment(text: str) -> sr.TextContentItem:
    return sr.TextContentItem(codes.DCM.Comment, text, relationship_type="CONTAINS")


def _evidence(instance: Instance, seg: Uids) -> Dataset:
    source = instance.frames[0].instance
    seg_reference = tags(ReferencedSOPClassUID=SegmentationStorage, ReferencedSOPInstanceUID=seg.instance)
    series = [
        tags(SeriesInstanceUID=seg.series, ReferencedSOPSequence=[seg_reference]),
        tags(SeriesInstanceUID=source.SeriesInstanceUID, ReferencedSOPSequence=instance_references(instance.frames)),
    ]
    return tags(StudyInstanceUID=source.StudyInstanceUID, ReferencedSeriesSequence=series)
