"""`slabseg info`."""

import argparse

from runtime.errors import BackendError
from runtime.support.command import Commands
from runtime.support.terminal import say


def add_command(commands: Commands) -> None:
    info = commands.add_parser("info", help="a model's card, or the backends that are usable here")
    info.set_defaults(action=_info)
    info.add_argument("model", nargs="?")


def _info(arguments: argparse.Namespace) -> None:
    from runtime.backends import CANDIDATES, open_backend
    from runtime.model.file import Model
    from runtime.model.limits import card_with_limits

    if arguments.model:
        model = Model.load(arguments.model)
        card = card_with_limits(model.card, model.spec.limits, model.spec.labels)
        say(f"{card.strip()}\n\nLabels: {', '.join(model.spec.labels)}\nSHA-256: {model.sha256}")
        return
    say(f"Models: {', '.join(Model.shipped())}\nBackends, in the order that auto tries them:")
    model = Model.load("brain")
    for name, device, *_, runs_ours in CANDIDATES:
        if not runs_ours:
            say(f"  {name:12} {device:5} only for imported nnU-Nets")
            continue
        try:
            backend = open_backend(model, name, device)
            backend.close()
            verdict = f"usable, in {backend.precision}"
        except BackendError as error:
            verdict = f"not usable: {str(error).removeprefix(f'{name} on {device}: ')}"
        say(f"  {name:12} {device:5} {verdict}")
