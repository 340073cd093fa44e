"""Refusals that only training makes."""

from runtime.errors import SegmentationError


class TrainingError(SegmentationError):
    """The data, the recipe or the run's folder cannot be used, or the run diverged."""
