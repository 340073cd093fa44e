"""`slabseg demo`."""

import argparse

from runtime.cli.segment import add_options, segment
from runtime.sample import SAMPLE
from runtime.support.command import Commands
from runtime.support.terminal import say


def add_command(commands: Commands) -> None:
    commands.add_parser("demo", help="segment the packaged head into the current folder").set_defaults(action=_demo)


def _demo(_: argparse.Namespace) -> None:
    say("Segmenting the Colin27 T1 head (Holmes et al. 1998)")
    add_options(parser := argparse.ArgumentParser())
    outputs = ["-o", "demo-mask.nii.gz", "--preview", "demo-preview.png"]
    segment(parser.parse_args([str(SAMPLE), "--model", "brain", *outputs]))
