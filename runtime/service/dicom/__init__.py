"""The DICOM node, which takes studies in."""
