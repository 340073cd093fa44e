"""What all of our work on one of PyTorch's devices shares."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from runtime.support.cpu import usable_memory


@functools.cache
def stream_of(device: torch.device) -> torch.cuda.Stream:
    """PyTorch keeps freed memory for the stream that used it, so a stream for each network would multiply it."""
    return torch.cuda.Stream(device)


@contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """On our own stream, and without the host's autocast, which would lower the precision."""
    stream = stream_of(device) if device.type == "cuda" else None
    with torch.cuda.stream(stream), torch.inference_mode(), torch.autocast(device.type, enabled=False):
        yield


def free_bytes(device: torch.device) -> int:
    """What PyTorch has cached is free to us."""
    if device.type != "cuda":
        return usable_memory()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
