"""Other people's kinds of network, as a backend sees them."""

import hashlib
import io
import warnings
from dataclasses import dataclass, field
from unittest import mock

import numpy as np
import onnx
import torch

from export.importers import assemble
from export.importers.nnunet.lower import lower
from export.importers.nnunet.network import Architecture, UNet
from runtime.backends.network import sampled
from runtime.backends.torch.interpreter import Interpreter
from runtime.model.file import Model
from runtime.model.patches import Part, Patches, Window
from runtime.model.spec import Channel, ModelSpec
from runtime.model.steps import Resample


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


def small_nnunet(*, folds=1, classes=14, residual=False):
    """An imported model with random weights, mirroring and resampling. It needs neither nnU-Net nor OpenVINO."""
    size, width, cube = (16, 24, 16), 8, (3, 3, 3)
    plan = Architecture(
        residual=residual,
        features=(width, 16, 32),
        kernels=(cube,) * 3,
        strides=((1, 1, 1), (2, 2, 2), (1, 2, 2)),
        depths=(2, 2, 1),
        decoder_depths=(1, 2),
    )
    features = width if folds == 1 else 0
    steps = (Resample((1.3, 1.1, 1.2)),)
    part = Part(Window(size, mirror=(0, 2)), tuple(range(classes)), steps, folds=folds, features=features)

    def converted(seed):
        torch.manual_seed(seed)
        unet = UNet(plan, 1, classes).eval().requires_grad_(False)
        network = unet if features else torch.nn.Sequential(unet, unet.head)
        return assemble.Converted(
            graph=lower(network, channels=1, outputs=part.outputs, size=size),
            source=lambda probe: network(torch.from_numpy(probe)).numpy(),
            head=torch.column_stack([unet.head.weight.flatten(1), unet.head.bias]).numpy() if features else None,
        )

    def output_of(graph, probe):
        return Interpreter(onnx.load_model_from_string(graph), torch.device("cpu"))(torch.from_numpy(probe))[0].numpy()

    labels = {value: f"class {value}" for value in range(1, classes)}
    spec = ModelSpec.imported("small", labels, (Channel("image", "any"),), Patches((part,)))
    with mock.patch.object(assemble, "_output_of", output_of):
        content, _ = assemble.assemble(assemble.Imported(spec, map(converted, range(folds)), "a test", None, {}))
    return Model.from_bytes(content)
