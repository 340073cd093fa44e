"""Calibrating INT8 on real scans, and keeping it only where it is faster and the masks survive."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from export.labelled.dataset import Case, Dataset
from export.labelled.metrics import mean_dice
from export.verify import CPU
from runtime.backends import openvino
from runtime.backends.base import Backend, BlockingLane
from runtime.backends.network import input_shapes
from runtime.backends.torch.interpreter import Interpreter, Step
from runtime.model.file import Model, Ranges
from runtime.pipeline.run import segment_scan
from runtime.scan import Scan

CASES = 6
MIN_SPEED_UP, MIN_AGREEMENT, MAX_DICE_LOSS = 1.15, 0.995, 0.001
# Narrower inputs gain nothing, and include the image itself.
MIN_CHANNELS = 16
# Clipping the rare extremes leaves finer steps for all other values.
RANGE_SHARES = (1, 0.7, 0.5)


def calibrate(model: Model, scans: Iterable[Scan | Sequence[Scan]], slices: range | None = None) -> Ranges:
    """The least and greatest value that each wide convolution reads, for scans or lists of channels.

    Zero, the padding, is always within them.
    """
    graph, ranges = Interpreter(model.graph("fp32"), CPU), Ranges()

    def note(step: Step, inputs: list[Any], _: Tensor) -> None:
        if step.operator == "Conv" and inputs[0].shape[1] >= MIN_CHANNELS and inputs[1].shape[-1] > 1:
            low, high = ranges.get(step.inputs[0], (0.0, 1e-6))
            ranges[step.inputs[0]] = min(low, inputs[0].amin().item()), max(high, inputs[0].amax().item())

    lane = BlockingLane(lambda slab: graph(torch.from_numpy(slab), note).numpy())
    for scan in scans:
        first, *others = [scan] if isinstance(scan, Scan) else scan
        segment_scan(first, model.spec, Backend("torch", "cpu", "fp32", [lane]), others=others, slices=slices)
    return ranges


def try_int8(model: Model, dataset: Dataset) -> tuple[Ranges, str]:
    """The ranges, or none if INT8 does not pay, and the evidence. Other cases are judged than calibrated on."""
    if not openvino.has_exact_int8():
        return {}, "INT8 was not tried: this CPU has no AVX2"
    cases = dataset.cases()
    cases = cases[:: max(1, len(cases) // (2 * CASES))][: 2 * CASES]
    widest = calibrate(model, (_read(dataset, case)[0] for case in cases[::2]))
    judged, classes = [_read(dataset, case) for case in cases[1::2] or cases], len(model.spec.labels)

    def opened(ranges: Ranges, *, full_precision: bool = False) -> Backend:
        return openvino.open_backend(replace(model, int8=ranges), None, None, full_precision)

    def masks(backend: Backend) -> list[np.ndarray]:
        return [segment_scan(scan, model.spec, backend, others=others).mask for (scan, *others), _ in judged]

    def scores(found: list[np.ndarray], wanted: list[np.ndarray]) -> list[float]:
        return [mean_dice(*pair, classes) for pair in zip(found, wanted, strict=True)]

    exact, truths = masks(opened({}, full_precision=True)), [truth for _, truth in judged]
    narrowed = [{name: (share * low, share * high) for name, (low, high) in widest.items()} for share in RANGE_SHARES]
    ranges, small = max(
        ((each, masks(opened(each))) for each in narrowed), key=lambda pair: min(scores(pair[1], exact))
    )
    agreement, loss = min(scores(small, exact)), np.mean(scores(exact, truths)) - np.mean(scores(small, truths))
    usual = opened({})
    speed_up = _seconds_for_a_slab(model, usual) / _seconds_for_a_slab(model, opened(ranges))
    kept = speed_up >= MIN_SPEED_UP and agreement >= MIN_AGREEMENT and loss <= MAX_DICE_LOSS
    return ranges if kept else {}, (
        f"INT8 is {'kept' if kept else 'dropped'}: on {len(judged)} case(s) it is {speed_up:.2f}x as fast as"
        f" {usual.precision}, agrees with FP32 to a Dice of {agreement:.4f} or more, and costs {loss:.4f} of Dice"
    )


def _read(dataset: Dataset, case: Case) -> tuple[list[Scan], np.ndarray]:
    scan, truth = dataset.read(case)
    return [scan, *dataset.read_others(case, scan)], truth


def _seconds_for_a_slab(model: Model, backend: Backend) -> float:
    """Of a patient's size, since training scans are often crops. CPU time, since other work may share the machine."""
    _, usual, _ = input_shapes(model, model.graph("fp32"), backend.max_plane)
    slab, seconds = np.random.default_rng(0).random(usual[1:], np.float32), []
    for _ in range(4):
        started = time.process_time()
        backend.lanes[0].run(slab)
        seconds.append(time.process_time() - started)
    return min(seconds)
