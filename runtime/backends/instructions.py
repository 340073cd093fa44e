"""Which of the CPU's instructions OpenVINO will use. Two environment variables can cap them."""

import os
import sys

from runtime.errors import BackendError
from runtime.support.cpu import cpu_features

OPENVINO_CAP, ONEDNN_CAP = "OV_CPU_MAX_ISA", "ONEDNN_MAX_CPU_ISA"
_WITHOUT_AVX2 = ("SSE41", "SSE42", "AVX")


def _caps() -> tuple[str, str]:
    onednn = os.environ.get(ONEDNN_CAP) or os.environ.get("DNNL_MAX_CPU_ISA", "")
    first, second = (cap.upper() for cap in (os.environ.get(OPENVINO_CAP, ""), onednn))
    return "" if first in ("ALL", "DEFAULT") else first, "" if second in ("ALL", "DEFAULT") else second


def cap() -> str:
    """The highest instruction set that the user allows, or nothing."""
    return next(filter(None, _caps()), "")


def align_caps() -> None:
    """OpenVINO and the oneDNN within it each read one. If they differ, it fails or silently computes wrong values."""
    if len(set(_caps())) == 1:
        return
    if all(_caps()) or sys.modules.get("openvino"):
        raise BackendError(f"set {OPENVINO_CAP} and {ONEDNN_CAP} to the same value before starting, or set neither")
    os.environ[OPENVINO_CAP] = os.environ[ONEDNN_CAP] = cap()


def has_exact_int8() -> bool:
    return "avx2" in cpu_features() and cap() not in _WITHOUT_AVX2


def largest_weight() -> int:
    """Without VNNI, two products with 8-bit inputs are summed in 16 bits, which 7-bit weights cannot overflow."""
    if cap() in ("AVX2", "AVX512_CORE"):
        return 64
    features = cpu_features()
    if cap().startswith("AVX2"):
        return 127 if "avxvnni" in features else 64
    return 127 if "avx512vnni" in features or ("avxvnni" in features and not cap()) else 64
