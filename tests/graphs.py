"""Other people's kinds of network, as a backend sees them."""

import hashlib
import io
import warnings
from dataclasses import dataclass, field

import numpy as np
import onnx
import torch

from runtime.backends.network import sampled


class _InHalf(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module.half()

    def forward(self, x):
        return self.module(x.half()).float()


@dataclass
class Exported:
    """A PyTorch module with an input of one fixed shape."""

    graphs: dict
    probe: np.ndarray
    expected: np.ndarray
    sha256: str
    int8: dict = field(default_factory=dict)
    elements_per_pixel: float = 256

    @classmethod
    def of(cls, module, shape, precisions=("fp32",)):
        probe = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
        expected, graphs = module.eval()(probe).detach().numpy()[0], {}
        for precision in precisions:
            with warnings.catch_warnings(action="ignore"):
                source = module if precision == "fp32" else _InHalf(module)
                torch.onnx.export(source, (probe,), file := io.BytesIO(), opset_version=17, dynamo=False)
            graphs[precision] = file.getvalue()
        return cls(graphs, probe.numpy()[0], expected, hashlib.sha256(graphs["fp32"]).hexdigest())

    def graph(self, precision):
        return onnx.load_model_from_string(self.graphs[precision])

    def reference(self):
        return self.probe, sampled(self.expected)


def patch_network():
    """Two channels in and five out, from the parts of an nnU-Net."""
    torch.manual_seed(0)
    layers = torch.nn.Sequential(
        torch.nn.Conv3d(2, 8, 3, stride=(1, 2, 2), padding=1),
        torch.nn.InstanceNorm3d(8, affine=True),
        torch.nn.LeakyReLU(),
        torch.nn.ConvTranspose3d(8, 5, (1, 2, 2), (1, 2, 2)),
    )
    return Exported.of(layers, (2, 6, 16, 24), ("fp32", "fp16"))
