"""The timing model's options, which `run` and `sim` share."""

import argparse
from pathlib import Path

from npuc.dialect.machines import DEFAULT_MACHINES, MACHINES
from npuc.runtime.profiling.profile import Profile


def configure(parser: argparse.ArgumentParser) -> None:
    usual = ", ".join(f"{name} for {target}" for target, name in DEFAULT_MACHINES.items())
    add = parser.add_argument_group("modelled time").add_argument
    add("--timing", action="store_true", help="print it by step, with what limits each")
    add("--trace", type=Path, metavar="FILE.json", help="write a timeline for ui.perfetto.dev")
    add("--picture", type=Path, metavar="FILE.svg", help="draw the array, with its flows and load")
    add("--machine", choices=list(MACHINES), help=f"default: {usual}")


def report(options: argparse.Namespace, profile: Profile) -> None:
    if options.timing or options.machine:
        print(f"\n{profile.timing}")
    if options.trace:
        profile.save_trace(options.trace)
    if options.picture:
        profile.save_picture(options.picture)
