"""Other MRI contrasts, painted from T1 heads and their region maps, after SynthStrip (Hoopes et al. 2022).

Each voxel gets a code for its zone and its brightness, once. A contrast is then a table with a value for each code,
so that the scan's own partial volumes and texture carry over into it.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from scipy.ndimage import distance_transform_edt, gaussian_filter

from runtime.model.spec import Normalisation
from runtime.pipeline.view import ModelView
from runtime.pipeline.window import find_window

LEVELS = 64
# Brightness of a head's voxels, where fluid is 1, grey matter 2 and white matter 3. The last level is fat.
T1_SCALE = np.linspace(0, 5, LEVELS)
SKULL_MM, SCALP_MM = 7, 18
# The lowest and highest signal of fluid, grey and white matter.
FAMILIES = {
    "any": ((0, 0.15, 0.15), (1, 1, 1)),
    "T2 and b0": ((0.9, 0.25, 0.15), (1.2, 0.65, 0.45)),
    "proton density and EPI": ((0.6, 0.65, 0.5), (1.1, 0.9, 0.8)),
    "FLAIR and diffusion": ((0, 0.6, 0.45), (0.3, 0.9, 0.75)),
}


class Zone(IntEnum):
    SKULL = 0
    SCALP = 1
    FACE = 2
    FLUID = 3
    GREY = 4
    WHITE = 5
    BODY = 6


@dataclass(frozen=True)
class Synthesis:
    """The share of patches that get a new contrast, and the values of `regionsTr` that are not grey matter."""

    share: float
    fluid: tuple[int, ...]
    white: tuple[int, ...]


def head_codes(view: ModelView, regions: np.ndarray, synthesis: Synthesis) -> np.ndarray:
    """Region maps end at the brain, so the zones outside it go by their distance from it."""
    image = view.whole()
    brain, fluid, white = (
        _on_grid(view, mask)
        for mask in (regions > 0, np.isin(regions, synthesis.fluid), np.isin(regions, synthesis.white))
    )
    distance = distance_transform_edt(~brain, [axis.mm for axis in view.grid])
    zones = np.select(
        [fluid, white, brain, distance <= SKULL_MM, distance <= SCALP_MM],
        [Zone.FLUID, Zone.WHITE, Zone.GREY, Zone.SKULL, Zone.SCALP],
        Zone.FACE,
    )
    if not all((zones == zone).any() for zone in (Zone.FLUID, Zone.GREY, Zone.WHITE)):
        raise ValueError("lacks the fluid, white matter or grey matter that the recipe's synthesis names")
    of_fluid = np.percentile(image[fluid], 35)
    of_grey, of_white = (np.median(image[zones == zone]) for zone in (Zone.GREY, Zone.WHITE))
    brightness = np.interp(image, [0, of_fluid, of_grey, of_white, 2 * of_white], [0, 1, 2, 3, T1_SCALE[-1]])
    return (zones * LEVELS + np.rint(brightness / T1_SCALE[1])).astype(np.uint16)


def body_codes(view: ModelView) -> np.ndarray:
    """For a scan without the organ: level 0 is air, and the others share the rest of its voxels equally."""
    image = gaussian_filter(view.whole(), 0.6)
    edges = np.quantile(image[image >= image.mean()], np.linspace(0, 1, LEVELS - 1, endpoint=False))
    return (Zone.BODY * LEVELS + np.digitize(image, edges)).astype(np.uint16)


def random_contrast(codes: np.ndarray, normalisation: Normalisation, random: np.random.Generator) -> np.ndarray:
    """A value for each code, scaled as the runtime would scale a whole scan that was painted with them."""
    table = np.concatenate([*_around_the_brain(random), *_within_the_brain(random), _body(random)]).astype(np.float32)
    table *= random.normal(1, random.uniform(0, 0.04), len(table)).astype(np.float32)  # Texture.
    low, high = find_window(table[codes[::4, ::4, ::4]], normalisation)
    # Later changes may brighten it, and a real scan hardly saturates.
    return (table - low) / (high - low) * random.uniform(0.7, 1)


def _around_the_brain(random: np.random.Generator) -> list[np.ndarray]:
    """Air and bone stay dark. What is a little brighter in T1 may be fluid, as the eyes are."""
    muscle = random.uniform(0.08, 0.8)
    fat = random.uniform(0, muscle) if random.random() < 0.3 else random.uniform(muscle, 1.4)
    # Echo-planar scans show next to nothing but the brain.
    signal = random.uniform(0.03, 0.4) if random.random() < 0.4 else 1
    eyes = random.uniform(0, 1) if random.random() < 0.35 else 0.4 * muscle * signal
    marrow, skin = random.uniform(0.15, 1), random.uniform(0.7, 1.4)
    knots = [0.2, 0.7, 1.1, 1.8, 4.5]
    usual = signal * np.array([0, 0.1 * muscle, 0.4 * muscle, muscle, fat])
    face = np.where(np.arange(len(knots)) == 2, eyes, usual)
    return [np.interp(T1_SCALE, knots, values) for values in (usual * marrow, usual * skin, face)]


def _within_the_brain(random: np.random.Generator) -> list[np.ndarray]:
    lowest, highest = random.choice(list(FAMILIES.values()))
    fluid, grey, white = random.uniform(lowest, highest)
    between = (grey + white) / 2
    # The darkest voxels at the label's rim may be bone or dura, and not fluid.
    rim = fluid * random.uniform(0, 1)
    return [
        np.interp(T1_SCALE, [0.4, random.uniform(0.7, 1.2), random.uniform(1.7, 2.5)], [rim, fluid, grey]),
        np.interp(T1_SCALE, [random.uniform(0.6, 1.3), 2, 3], [fluid, grey, between]),
        np.interp(T1_SCALE, [1, 2, 3], [fluid, between, white]),
    ]


def _body(random: np.random.Generator) -> np.ndarray:
    """A soft-tissue window, or any signal for each tissue."""
    ranks = np.linspace(0, 1, LEVELS)
    if random.random() < 0.35:
        return np.interp(ranks, [random.uniform(0, 0.5), random.uniform(0.85, 1)], [0, 1])
    knots = np.sort(random.uniform(0.05, 1, 5))
    return np.interp(ranks, [0, *knots], [0, *random.uniform(0.05, 1, len(knots))])


def _on_grid(view: ModelView, mask: np.ndarray) -> np.ndarray:
    share = np.empty(view.grid.shape, np.float32)
    view.resample(mask.view(np.uint8), share, range(view.grid.z.size))
    return share > 0.5
