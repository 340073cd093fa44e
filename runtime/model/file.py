"""The `.slabseg` model file: a zip of a JSON manifest, ONNX graphs and weights, with no pickle."""

import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from runtime.errors import ModelError
from runtime.model.archive import MANIFEST, MembersOnDisk, blamed_on, check_members, npy_bytes, sha256_of, zipped
from runtime.model.imported import INPUT, OUTPUT, ImportedNetwork, Precision, Ranges, member_names
from runtime.model.spec import ModelSpec
from runtime.model.weights import Assembly
from runtime.support.files import PathLike
from runtime.support.long_paths import unlimited

if TYPE_CHECKING:
    import onnx

__all__ = ["INPUT", "OUTPUT", "Model", "Precision", "Ranges"]
FORMAT_VERSION = 2
MAX_BYTES = 2**30
# An import's networks are stored as they are, and read one at a time.
MAX_IMPORTED_BYTES = 2**33
SHIPPED = Path(__file__).with_name("shipped")
# The largest error that half precision may cause, as a share of the range of the reference logits.
HALF_TOLERANCE = 0.02
_MEMBERS = ("fp32.onnx", "fp16.onnx", "assembly.json", "weights.bin", "probe.npy", "reference.npy")


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """`network` describes the PyTorch network, and `shapes` its tensors, for export and fine-tuning.

    `elements_per_pixel` is the size of the graph's largest tensor over the pixels of a slab's plane.
    `int8` has the ranges of the tensors that a CPU may quantise, if any.
    An imported model has none of those, but its `networks`.
    """

    spec: ModelSpec
    card: str
    network: dict[str, Any]
    shapes: dict[str, list[int]]
    elements_per_pixel: float
    int8: Ranges
    sha256: str
    members: Mapping[str, bytes]
    networks: tuple[ImportedNetwork, ...] = ()

    @staticmethod
    def shipped() -> list[str]:
        return sorted(path.stem for path in SHIPPED.glob("*.slabseg"))

    @classmethod
    def load(cls, source: PathLike) -> "Model":
        """`source` is a shipped model's name, or a file."""
        names = cls.shipped()
        path = SHIPPED / f"{source}.slabseg" if source in names else Path(source)
        try:
            if not unlimited(path).is_file():
                raise ModelError(f"the model {source} is neither a file nor one of {', '.join(names)}")
            if unlimited(path).stat().st_size > MAX_IMPORTED_BYTES:
                raise ModelError(f"{path} is larger than a model may be ({MAX_IMPORTED_BYTES >> 20} MiB)")
            with unlimited(path).open("rb") as file:
                return cls._read(file, name=str(path), path=path)
        except OSError as error:
            raise ModelError(f"cannot read the model {path}: {error.strerror}") from error

    @classmethod
    def from_bytes(cls, data: bytes, name: str = "the model") -> "Model":
        return cls._read(io.BytesIO(data), name=name, path=None)

    @classmethod
    def _read(cls, file: BinaryIO, *, name: str, path: Path | None) -> "Model":
        size = file.seek(0, io.SEEK_END)
        with blamed_on(name), zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > max(MAX_BYTES, size):
                raise ValueError(f"it unpacks to over {MAX_BYTES >> 20} MiB")
            manifest = json.loads(archive.read(MANIFEST))
            if manifest["format"] > FORMAT_VERSION:
                raise ModelError(f"{name} has format {manifest['format']}, which needs a newer slabseg than this one")
            spec = ModelSpec.from_json(manifest["spec"])
            by_network = _network_members(spec)
            if size > MAX_BYTES and not by_network:
                raise ModelError(f"{name} is larger than a model may be ({MAX_BYTES >> 20} MiB)")
            needed = [member for names in by_network for member in names.values()] or _MEMBERS
            checksums = {member: manifest["sha256"][member] for member in needed}
            check_members(archive, checksums)
            on_disk = MembersOnDisk(path, checksums) if path and by_network else None
            members = on_disk or {member: archive.read(member) for member in needed}
            file.seek(0)
            return cls(
                spec=spec,
                card=str(manifest["card"]),
                network=manifest["network"],
                shapes=manifest["shapes"],
                elements_per_pixel=max(1.0, float(manifest["elements_per_pixel"])),
                int8={name: _checked_range(*ends) for name, ends in manifest.get("int8", {}).items()},
                sha256=sha256_of(file),
                members=members,
                networks=tuple(
                    ImportedNetwork(spec, number, checksums[names["graph"]], members)
                    for number, names in enumerate(by_network)
                ),
            )

    def weights(self) -> dict[str, np.ndarray]:
        """The network's FP16 tensors by their PyTorch names, with batch norm folded in."""
        with blamed_on(self.spec.name):
            ends = np.cumsum([np.prod(shape) for shape in self.shapes.values()])
            flat = np.split(np.frombuffer(self.members["weights.bin"], "<f2"), ends[:-1])
            return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), flat, strict=True)}

    def graph(self, precision: Precision) -> "onnx.ModelProto":
        """A self-contained graph from float32 [1, channels, depth, height, width]; of an import, the first."""
        from runtime.model.graph import bind

        if self.networks:
            return self.networks[0].graph(precision)
        with blamed_on(self.spec.name):
            fields = json.loads(self.members["assembly.json"])
            assemblies = {name: Assembly.from_json(assembly) for name, assembly in fields.items()}
            return bind(
                self.members[f"{precision}.onnx"], assemblies, self.weights(), self.spec.slabs, self.elements_per_pixel
            )

    def reference(self) -> tuple[np.ndarray, np.ndarray]:
        """A small slab, and the logits that PyTorch gave for it."""
        if self.networks:
            return self.networks[0].reference()
        with blamed_on(self.spec.name):
            probe, logits = (np.load(io.BytesIO(self.members[name])) for name in ("probe.npy", "reference.npy"))
            return probe.astype(np.float32), logits.astype(np.float32)


def _network_members(spec: ModelSpec) -> list[dict[str, str]]:
    parts = [spec.patches.parts[owner] for owner in spec.patches.owners] if spec.patches else []
    return [member_names(number, has_head=part.features > 0) for number, part in enumerate(parts)]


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
    members["probe.npy"], members["reference.npy"] = map(npy_bytes, reference)
    shapes = {name: tensor.shape for name, tensor in weights.items()}
    return pack_members(spec, card, members, network=network, shapes=shapes, elements_per_pixel=elements_per_pixel)


def pack_members(spec: ModelSpec, card: str, members: Mapping[str, bytes], **facts: Any) -> bytes:
    manifest = {"format": FORMAT_VERSION, "spec": asdict(spec), "card": card}
    return zipped(manifest | {"network": {}, "shapes": {}, "elements_per_pixel": 1} | facts, members)


def with_int8(data: bytes, ranges: Ranges) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return zipped(json.loads(members.pop(MANIFEST)) | {"int8": ranges}, members) if ranges else data
