"""Trained network -> inference graph -> verified model file."""

from importlib.util import find_spec

if not find_spec("torch"):
    raise ModuleNotFoundError("PyTorch is missing: install slabseg's [train] extra, or [export] to export only")
