"""Runs seeded random kernels on the simulator and the interpreter, and holds both to NumPy.

python benchmarks/fuzz.py --count 1000 --jobs 2
python benchmarks/fuzz.py --first 417 --count 1 --show
"""

import argparse
import faulthandler
import gc
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from random_programs import KINDS, generate, judge
from random_programs.judge import compare, load, target_of

from npuc.runtime.options import current_options


def run_once(seed: int) -> None:
    """For `make accept`: a program's first call, if the current target is the program's own."""
    program = generate(seed)
    if target_of(program) == current_options().target and not program.is_refused:
        with tempfile.TemporaryDirectory() as folder:
            compare("simulator", load(program, Path(folder)), program.calls[0])


def kind_of(chosen: str | None, seed: int) -> str:
    """Without a choice, of each 11 seeds 6 are plain, 2 special, and one of each other kind."""
    return chosen or (*KINDS, "special", *["plain"] * 5)[seed % 11]


def failure_of(kind: str | None, seed: int) -> str | None:
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as folder:
        try:
            judge(generate(seed, kind_of(kind, seed)), Path(folder))
        except Exception:
            return traceback.format_exc(limit=-2)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--kind", choices=KINDS, help="what the programs have (default: a mix)")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--show", action="store_true", help="print each kernel that fails")
    options = parser.parse_args()
    seeds, failed = range(options.first, options.first + options.count), []
    gc.freeze()
    gc.set_threshold(100_000)  # The workers inherit both, and spend less time collecting.
    with ProcessPoolExecutor(options.jobs) as pool:
        for done, (seed, failure) in enumerate(
            zip(seeds, pool.map(partial(failure_of, options.kind), seeds), strict=True), 1
        ):
            if failure is not None:
                failed.append(seed)
                program = generate(seed, kind_of(options.kind, seed))
                source = program.text() if options.show else ""
                print(f"seed {seed}:\n{source}{failure}", flush=True)
            if done % 25 == 0:
                print(f"{done} run, {len(failed)} failed", file=sys.stderr, flush=True)
    print(f"measured: {len(seeds) - len(failed)} of {len(seeds)} programs are right", *failed)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
