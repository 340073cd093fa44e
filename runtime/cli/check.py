"""`slabseg check`."""

import argparse
import json
from typing import Any

from runtime.errors import BackendError
from runtime.support.command import Commands
from runtime.support.terminal import say


def add_command(commands: Commands) -> None:
    check = commands.add_parser("check", help="test each backend of this machine on a packaged scan, and time it")
    check.set_defaults(action=_check)
    check.add_argument("--json", action="store_true", help="print the findings as JSON, for a bug report")


def _check(arguments: argparse.Namespace) -> int:
    from runtime.cli._checking import describe_machine, try_backends

    machine, rows = describe_machine(), []
    if not arguments.json:
        _say_machine(machine)
    for row in try_backends():
        rows.append(row)
        if not arguments.json:
            _say_backend(row)
    statuses = {row["status"] for row in rows}
    passed = statuses - {"absent"} == {"ok"}
    if arguments.json:
        say(json.dumps({"ok": passed, "machine": machine, "backends": rows}, indent=1))
    elif statuses == {"absent"}:
        say("\nFAILED: no backend is installed; install slabseg again, with its dependencies.")
    else:
        say("\nEvery backend that is present gives the right mask." if passed else "\nFAILED: see above.")
    return 0 if passed else BackendError.exit_status


def _say_machine(machine: dict[str, Any]) -> None:
    capped = f", capped at {machine['instruction_cap']}" if machine["instruction_cap"] else ""
    say(f"System:   {machine['system']}")
    say(f"CPU:      {machine['cpu']} ({' '.join(machine['instructions'])}{capped})")
    say(f"Usable:   {machine['cores']} core(s), {machine['memory_gb']} GB")
    for gpu in machine["gpus"]:
        say(f"GPU:      {gpu['name']}, {gpu.get('memory')}, driver {gpu.get('driver')}")
    if not machine["gpus"]:
        say("GPU:      no NVIDIA GPU or driver was found")
    say(f"Versions: {', '.join(f'{name} {version}' for name, version in machine['versions'].items())}\n")


def _say_backend(row: dict[str, Any]) -> None:
    if row["status"] == "ok":
        times = f"first scan {row['first_scan_seconds']:.2f} s, warm {row['warm_seconds']:.2f} s"
        details = f"{row['precision']}, Dice {row['dice']:.4f}, {times}"
    else:
        details = row["reason"]
    say(f"{row['backend']:12} {row['device']:5} {row['status']:7} {details}")
    if "remedy" in row:
        say(f"{'':26} To mend it, {row['remedy']}")
