"""The networks, and the way from a trained one to a verified model file."""

from importlib.util import find_spec

if not find_spec("torch"):
    raise ModuleNotFoundError("PyTorch is missing; slabseg's [train] and [export] extras bring it")
