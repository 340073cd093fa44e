"""Work that a model may leave out, because its export found that its masks stay the same."""

from dataclasses import dataclass

from runtime.model.checks import require


@dataclass(frozen=True)
class Shortcuts:
    """With `locate`, a first pass finds the part of the planes that holds the organ: on a grid twice as coarse or,
    for a model that runs on the scan's own slices, on every few of those.

    Such a model averages thinner ones up to `thinnest_mm`.
    """

    locate: bool = False
    thinnest_mm: float | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.locate, bool), "locate is true or false")
        require(self.thinnest_mm is None or 0 < self.thinnest_mm < 100, "thinnest_mm must be between 0 and 100")
