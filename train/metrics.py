"""Agreement between two boolean masks."""

import numpy as np


def dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    """Two empty masks agree."""
    total = np.count_nonzero(predicted) + np.count_nonzero(truth)
    return float(2 * np.count_nonzero(predicted & truth) / total) if total else 1.0
