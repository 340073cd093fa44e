"""The packaged head. NOTICE has its origin and licence."""

from pathlib import Path

SAMPLE = Path(__file__).with_name("colin27.nii.gz")
