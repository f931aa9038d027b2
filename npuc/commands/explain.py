"""Print how a kernel of a .npu file is fused and scheduled, and its modelled time, step by step.

Nothing runs. `schedule_hint` takes a schedule as it is printed here.
"""

import argparse

from npuc.commands import call_options, kernel_call
from npuc.dialect.machines import MACHINES
from npuc.runtime.options import options as using


def configure(parser: argparse.ArgumentParser) -> None:
    kernel_call.configure(parser)
    call_options.configure(parser, runs=False)
    parser.add_argument("--machine", choices=list(MACHINES), help="default: the target's usual one")


def main(options: argparse.Namespace) -> None:
    kernel, arguments = kernel_call.load(options)
    with using(**call_options.settings(options)):
        executable = kernel.compile(*arguments.values())
        flat = executable.signature.bind(tuple(arguments.values()), {}).arguments
        print(executable.explained(flat, options.machine))
