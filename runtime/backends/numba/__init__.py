"""nnU-Nets on the CPU in FP32, by Winograd's method, which needs a fraction of a plain convolution's products."""

import math
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numba
import numpy as np

from runtime.backends.base import AbsentError, Backend, Lane
from runtime.backends.cache import CacheEntry
from runtime.backends.network import Network, Shape
from runtime.model.imported import ImportedNetwork
from runtime.support.cpu import cpu_features, usable_cores
from runtime.support.software import VERSION

if TYPE_CHECKING:
    from runtime.backends.numba.program import Program
    from runtime.backends.numba.workspace import Workspace

# A network that is smaller would not repay compiling the kernels. Each product takes longer here than in OpenVINO.
FEWEST_PRODUCTS, LEAST_SAVING = 10**10, 2


class _ProgramLane(Lane):
    def __init__(self, program: "Program", space: "Workspace", output_shape: Shape) -> None:
        self._program, self._space, self._output_shape = program, space, output_shape

    def input(self, shape: Shape) -> np.ndarray:
        return self._space.flat(self._program.source)[: math.prod(shape)].reshape(shape)

    def start(self) -> None:
        """The work is done in `wait`."""

    def wait(self) -> np.ndarray:
        for operation in self._program.operations:
            operation(self._space)
        result = self._program.result
        return self._space.flat(result)[: result.channels].reshape(self._output_shape)

    def rest(self) -> None:
        self._space.release()


def open_backend(
    network: Network, gpu: None, threads: int | None, full_precision: bool, *, only_if_quickest: bool = False
) -> Backend:
    if not isinstance(network, ImportedNetwork):
        raise AbsentError("it runs only imported networks")
    features, threads = cpu_features(), threads or usable_cores()
    if only_if_quickest and (not {"avx2", "fma"} <= features or ("avx512bf16" in features and not full_precision)):
        raise AbsentError("OpenVINO suits this processor better")
    from runtime.backends.numba.program import Program
    from runtime.backends.numba.workspace import Workspace

    program = Program(network.graph("fp32").graph, threads)
    if only_if_quickest and program.products < max(FEWEST_PRODUCTS, LEAST_SAVING * program.own_products):
        raise AbsentError("OpenVINO suits this network better")
    space, resources = Workspace(program.floats, threads), ExitStack()
    resources.callback(space.close)
    lane = _ProgramLane(program, space, (*network.part.window.size, network.part.outputs))
    backend = Backend("numba", "cpu", "fp32", [lane], resources=resources)
    # The kernels are compiled for each kind of processor, so each must once reproduce the reference.
    proof = CacheEntry("proof", network.sha256, sorted(features), numba.__version__, VERSION)
    if not proof.read():
        backend.verified(network)
        proof.write(b"verified")
    return backend
