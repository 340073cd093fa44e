"""The `.slabseg` model file: a zip of a JSON manifest, ONNX graphs and weights, with no pickle."""

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from runtime.errors import ModelError
from runtime.model.spec import ModelSpec
from runtime.model.weights import Assembly
from runtime.support.files import PathLike

if TYPE_CHECKING:
    import onnx

FORMAT_VERSION = 1
MAX_BYTES = 2**30
SHIPPED = Path(__file__).with_name("shipped")
INPUT, OUTPUT = "slab", "logits"
Precision = Literal["fp32", "fp16"]
Ranges = dict[str, tuple[float, float]]
# The largest error that half precision may cause, as a share of the range of the reference logits.
HALF_TOLERANCE = 0.02
_MEMBERS = ("fp32.onnx", "fp16.onnx", "assembly.json", "weights.bin", "probe.npy", "reference.npy")


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """`network` describes the PyTorch network, and `shapes` its tensors, for export and fine-tuning.

    `elements_per_pixel` is the size of the graph's largest tensor over the pixels of a slab's plane.
    `int8` has the ranges of the tensors that a CPU may quantise, if any.
    """

    spec: ModelSpec
    card: str
    network: dict[str, Any]
    shapes: dict[str, list[int]]
    elements_per_pixel: float
    int8: Ranges
    sha256: str
    members: Mapping[str, bytes]

    @staticmethod
    def shipped() -> list[str]:
        return sorted(path.stem for path in SHIPPED.glob("*.slabseg"))

    @classmethod
    def load(cls, source: PathLike) -> "Model":
        """`source` is a shipped model's name, or a file."""
        names = cls.shipped()
        path = SHIPPED / f"{source}.slabseg" if source in names else Path(source)
        try:
            if not path.is_file():
                raise ModelError(f"the model {source} is neither a file nor one of {', '.join(names)}")
            if path.stat().st_size > MAX_BYTES:
                raise ModelError(f"{path} is larger than a model may be ({MAX_BYTES >> 20} MiB)")
            return cls.from_bytes(path.read_bytes(), str(path))
        except OSError as error:
            raise ModelError(f"cannot read the model {path}: {error.strerror}") from error

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the model") -> "Model":
        with _blamed_on(name), zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MiB")
            manifest = json.loads(archive.read("manifest.json"))
            if manifest["format"] > FORMAT_VERSION:
                raise ModelError(f"{name} has format {manifest['format']}, which needs a newer slabseg than this one")
            members = {member: archive.read(member) for member in _MEMBERS}
            for member, content in members.items():
                if hashlib.sha256(content).hexdigest() != manifest["sha256"][member]:
                    raise ValueError(f"the checksum of {member} is wrong")
            return cls(
                ModelSpec.from_json(manifest["spec"]),
                str(manifest["card"]),
                manifest["network"],
                manifest["shapes"],
                max(1.0, float(manifest["elements_per_pixel"])),
                {name: _checked_range(*ends) for name, ends in manifest.get("int8", {}).items()},
                hashlib.sha256(data).hexdigest(),
                members,
            )

    def weights(self) -> dict[str, np.ndarray]:
        """The network's FP16 tensors by their PyTorch names, with batch norm folded in."""
        with _blamed_on(self.spec.name):
            ends = np.cumsum([np.prod(shape) for shape in self.shapes.values()])
            flat = np.split(np.frombuffer(self.members["weights.bin"], "<f2"), ends[:-1])
            return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), flat, strict=True)}

    def graph(self, precision: Precision) -> "onnx.ModelProto":
        """A self-contained graph from float32 [1, 1, depth, height, width] to float32 logits."""
        from runtime.model.graph import bind

        with _blamed_on(self.spec.name):
            fields = json.loads(self.members["assembly.json"])
            assemblies = {name: Assembly.from_json(assembly) for name, assembly in fields.items()}
            return bind(
                self.members[f"{precision}.onnx"], assemblies, self.weights(), self.spec.slabs, self.elements_per_pixel
            )

    def reference(self) -> tuple[np.ndarray, np.ndarray]:
        """A small slab, and the logits that PyTorch gave for it."""
        with _blamed_on(self.spec.name):
            probe, logits = (np.load(io.BytesIO(self.members[name])) for name in ("probe.npy", "reference.npy"))
            return probe.astype(np.float32), logits.astype(np.float32)


def _checked_range(low: float, high: float) -> tuple[float, float]:
    if not -65504 <= low <= 0 < high <= 65504:
        raise ValueError(f"it has the INT8 range {low} to {high}")
    return low, high


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference as a share of the logits' range. Infinite for a wrong shape or a NaN."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    return float(np.abs(actual - expected).max() / max(np.ptp(expected), 0.1 * np.abs(expected).max(), 1e-6))


def pack(
    spec: ModelSpec,
    card: str,
    network: dict[str, Any],
    weights: Mapping[str, np.ndarray],
    graphs: Mapping[Precision, bytes],
    assemblies: Mapping[str, Assembly],
    elements_per_pixel: float,
    reference: tuple[np.ndarray, np.ndarray],
) -> bytes:
    """The bytes of a model file. The same model always gives the same bytes."""
    members = {f"{precision}.onnx": graph for precision, graph in graphs.items()}
    members["assembly.json"] = json.dumps({name: asdict(a) for name, a in assemblies.items()}).encode()
    members["weights.bin"] = b"".join(tensor.astype("<f2").tobytes() for tensor in weights.values())
    for name, array in zip(("probe.npy", "reference.npy"), reference, strict=True):
        np.save(buffer := io.BytesIO(), array)
        members[name] = buffer.getvalue()
    manifest = {
        "format": FORMAT_VERSION,
        "spec": asdict(spec),
        "card": card,
        "network": network,
        "shapes": {name: tensor.shape for name, tensor in weights.items()},
        "elements_per_pixel": elements_per_pixel,
        "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in members.items()},
    }
    return _zipped(manifest, members)


def with_int8(data: bytes, ranges: Ranges) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return _zipped(json.loads(members.pop("manifest.json")) | {"int8": ranges}, members) if ranges else data


def _zipped(manifest: dict[str, Any], members: Mapping[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in {"manifest.json": json.dumps(manifest, indent=1).encode(), **members}.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # zipfile, json, NumPy and protobuf each have their own ways to fail.
        raise ModelError(f"{name} is damaged, or is not a slabseg model: {error}") from error
