"""Runs torch's own OpInfo samples through the backend, and holds the results to eager torch.

Every operator runs in f32. Those with any part on the NPU also run in bf16, i32 and bool, and with
dynamic sizes, as do those that have no f32 form. With `--record`, a run that was stopped goes on
where it was.
"""

import argparse
import gc
import json
import logging
import os
import re
import sys
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from torch_interop.opinfo import DTYPES, KNOWN, judge, operators

from npuc import torch as backend
from npuc.dialect.disk_cache import build_identity, identity_of

RECORD_VERSION = 1
APART = r"^(linalg|fft|special)\."  # Random operators have no samples that count.


def start_worker():
    torch.set_num_threads(1)
    logging.disable()  # torch logs each error input that it refuses.
    torch._dynamo.config.run_gc_after_compile = False
    gc.freeze()  # Walking torch's own objects would take a fifth of the time.
    gc.set_threshold(100_000)


def outcome_of(options, name):
    """Where the operator runs in f32, the count of its samples, and each fault."""
    run = partial(judge, name, seed=options.seed, interpreted=options.interpreter)
    first = run("f32", False, options.samples)
    outcomes = {("f32", "static"): first}
    if first.on_npu or not first.samples:
        for dtype in options.dtypes:
            if dtype != "f32":
                outcomes[dtype, "static"] = run(dtype, False, options.samples)
            if outcomes[dtype, "static"].on_npu and options.dynamic_samples != 0:
                outcomes[dtype, "dynamic"] = run(dtype, True, options.dynamic_samples)
    faults = [f"{' '.join(key)}: {f}" for key, each in outcomes.items() for f in each.faults]
    samples = sum(each.samples for each in outcomes.values())
    return {"name": name, "place": first.place, "samples": samples, "faults": faults}


def outcomes(options, names):
    """Those that the record has from these sources and options, and then the others."""
    chosen = {k: v for k, v in vars(options).items() if k not in ("names", "jobs", "record")}
    sources = [build_identity(), identity_of(str(Path(backend.__file__).parent))]
    run = {"version": RECORD_VERSION, "npuc": sources, "torch": torch.__version__} | chosen
    with options.record.open("a+") as record:
        record.seek(0)
        entries = (entry["outcome"] for entry in map(json.loads, record) if entry["run"] == run)
        known = {outcome["name"]: outcome for outcome in entries}
        yield from (known[name] for name in names if name in known)
        with ProcessPoolExecutor(options.jobs, initializer=start_worker) as pool:
            left = [pool.submit(outcome_of, options, name) for name in names if name not in known]
            for future in as_completed(left):
                print(json.dumps({"run": run, "outcome": future.result()}), file=record, flush=True)
                yield future.result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="operators (default: all)")
    parser.add_argument("--samples", type=int, help="the most for each operator and dtype")
    parser.add_argument("--dynamic-samples", type=int, help="the same with dynamic sizes")
    parser.add_argument("--dtypes", nargs="*", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--interpreter", action="store_true", help="in place of the simulator")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--record", type=Path, default=os.devnull, help="a file of outcomes")
    options = parser.parse_args()
    names, places, samples, wrong = options.names or list(operators()), Counter(), 0, []
    general = defaultdict(list)
    for number, outcome in enumerate(outcomes(options, names), 1):
        name, place = outcome["name"], outcome["place"]
        places[place] += 1
        samples += outcome["samples"]
        if not re.search(APART, name) and place != "nowhere":
            general[place].append(name)
        faults = [each for each in outcome["faults"] if not re.match(KNOWN.get(name, "$^"), each)]
        wrong += [name] * bool(faults)
        for fault in faults[:4]:
            print(f"WRONG {name} {fault}", flush=True)
        if number % 50 == 0:
            print(f"{number} operators, {len(wrong)} wrong", file=sys.stderr, flush=True)
    computing = places.total() - places["nowhere"]
    print(f"measured: {samples} samples of {len(names)} operators; {len(wrong)} wrong", *wrong)
    print(
        f"Of the {computing} that compute in f32, {places['npu']} run wholly on the NPU "
        f"({places['npu'] / max(computing, 1):.0%}) and {places['partly']} partly."
    )
    own, total = len(general["npu"]), sum(map(len, general.values()))
    print(f"Without linalg, fft and special: {own} of {total} ({own / max(total, 1):.0%}).")
    print("Partly in torch:", *general["partly"], "\nWholly in torch:", *general["torch"])
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
