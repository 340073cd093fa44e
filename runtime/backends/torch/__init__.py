"""The model's graph on PyTorch: cuDNN in FP16, or FP32 on the CPU. It changes none of PyTorch's global settings."""

from contextlib import ExitStack

import numpy as np
import torch

from runtime.backends.base import AbsentError, Backend, BlockingLane, largest_cpu_plane, largest_plane
from runtime.backends.network import Network
from runtime.backends.torch.devices import computing_on, free_bytes
from runtime.backends.torch.interpreter import Interpreter
from runtime.backends.torch.lanes import KeepingLane, PinnedLane, Runner
from runtime.model.file import Precision
from runtime.model.imported import ImportedNetwork
from runtime.support.cpu import usable_cores


def open_backend(network: Network, gpu: int | None, threads: int | None, full_precision: bool) -> Backend:
    if gpu is None:
        return _open_on_cpu(network, threads)
    if gpu >= (count := torch.cuda.device_count()):
        raise AbsentError(f"there is no cuda:{gpu}; PyTorch {torch.__version__} sees {count} GPU(s)")
    device = torch.device("cuda", gpu)
    is_half = torch.cuda.get_device_capability(device) >= (7, 0) and not full_precision
    precision: Precision = "fp16" if is_half else "fp32"
    side = largest_plane(network, free_bytes(device) // 2, 2 if is_half else 4)  # The host may need the card too.
    with computing_on(device):
        runner = Runner(Interpreter(network.graph(precision), device), device)
    resources = ExitStack()
    resources.callback(runner.forget)
    lanes = [(KeepingLane if isinstance(network, ImportedNetwork) else PinnedLane)(runner) for _ in range(2)]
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
