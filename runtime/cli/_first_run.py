"""Says why a first run is slow."""

from contextlib import AbstractContextManager

from numba.core import event

from runtime.support.terminal import say


def announcing_compilation() -> AbstractContextManager[object]:
    """Numba reports a compilation only when its cache has no answer."""
    return event.install_listener("numba:compile", _Notice())


class _Notice(event.Listener):
    said = False

    def on_start(self, _: event.Event) -> None:
        if not self.said:
            say("Compiling kernels for this machine and this type of voxel. Later runs skip this.", to_stderr=True)
        self.said = True

    def on_end(self, _: event.Event) -> None:
        """Nothing to add."""
