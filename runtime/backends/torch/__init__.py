"""The model's graph on PyTorch: cuDNN in FP16, or FP32 on the CPU. It changes none of PyTorch's global settings."""

from contextlib import ExitStack

import numpy as np
import torch

from runtime.backends.base import AbsentError, Backend, BlockingLane, largest_cpu_plane, largest_plane
from runtime.backends.network import Network
from runtime.backends.torch.interpreter import Interpreter
from runtime.backends.torch.lanes import PinnedLane, Runner
from runtime.model.file import Precision
from runtime.support.cpu import usable_cores


def open_backend(network: Network, gpu: int | None, threads: int | None, full_precision: bool) -> Backend:
    if gpu is None:
        return _open_on_cpu(network, threads)
    if gpu >= (count := torch.cuda.device_count()):
        raise AbsentError(f"there is no cuda:{gpu}; PyTorch {torch.__version__} sees {count} GPU(s)")
    device = torch.device("cuda", gpu)
    is_half = torch.cuda.get_device_capability(device) >= (7, 0) and not full_precision
    precision: Precision = "fp16" if is_half else "fp32"
    # What PyTorch has cached is free to us. A captured graph and the eager runs each need their own half.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    side = largest_plane(network, (torch.cuda.mem_get_info(device)[0] + cached) // 2, 2 if is_half else 4)
    runner = Runner(Interpreter(network.graph(precision), device), device)
    resources = ExitStack()
    resources.callback(runner.forget)
    lanes = [PinnedLane(runner, device) for _ in range(2)]
    return Backend("torch", str(device), precision, lanes, side, resources).verified(network)


def _open_on_cpu(network: Network, threads: int | None) -> Backend:
    interpreter, cores = Interpreter(network.graph("fp32"), torch.device("cpu")), usable_cores()

    def compute(slab: np.ndarray) -> np.ndarray:
        hosts = torch.get_num_threads()
        torch.set_num_threads(threads or min(hosts, cores))
        try:
            return interpreter(torch.from_numpy(slab)).numpy()
        finally:
            torch.set_num_threads(hosts)

    return Backend("torch", "cpu", "fp32", [BlockingLane(compute)], largest_cpu_plane(network))
