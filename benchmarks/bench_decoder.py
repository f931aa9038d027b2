"""A decoder of Llama 3.2 1B's shape, with seeded weights: compile time, traffic, memory.

It needs about 3.5 GB. Times are CPU seconds of this process, so other load matters little.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import npuc as npu
from npuc.dialect.structures import leaves
from npuc.dialect.target import PROGRAM_BYTES
from npuc.executable import design_text
from npuc.passes.core.footprint import program_bytes
from npuc.runtime.device import Buffer, Configuration
from npuc.runtime.devices import SimDevice, use_device
from npuc.runtime.installed.tools import find_aiecc

LLAMA_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "intermediate_size": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": True,
}
POSITIONS = 1024


class SkippingDevice(SimDevice):
    """While `idle`, a dispatch only writes zeros, so that a context can be filled quickly."""

    idle = False

    def run(self, configuration: Configuration, stream: bytes, buffers: Sequence[Buffer]) -> None:
        if self.idle:
            buffers[0].write(0, np.zeros(buffers[0].size, np.uint8))
        else:
            super().run(configuration, stream, buffers)


def show(name: str, figure: str, remark: str = "") -> None:
    print(f"  {name:<44}{figure:>12}  {remark}", flush=True)


def streamed_bytes(model: npu.models.Model) -> int:
    """The weights that a step must read: all but the rows of its tables."""
    weights = model.weights
    head = weights.embedding if weights.head is None else weights.head
    return sum(t.nbytes for t in leaves([weights.layers, weights.norm, head]) if t is not None)


def compile_cold(model: npu.models.Model) -> None:
    start = time.process_time()
    executables = model.compile(plan=False)
    show("cold compile of both versions", f"{time.process_time() - start:.1f} s")
    for name, executable in executables.items():
        sizes = [program_bytes(set(c.functions), c.target) for c in executable.configurations]
        figure = " + ".join(f"{size:,}" for size in sizes)
        show(f"estimated program bytes, {name}", figure, f"of {PROGRAM_BYTES:,}")


def simulate_step(model: npu.models.Model) -> None:
    config, position = model.config, len(model.context)
    with npu.profile() as step:
        model.decode(1)
    element = 1 if model.setup.kv_cache == "int8" else 2
    cache = 2 * config.layers * config.kv_heads * config.head_size * element * (position + 1)
    counts = f"{step.dispatches}, {step.compilations}, {step.configurations}"
    show(f"position {position}: dispatches, compiles, loads", counts)
    ratio = step.ddr_bytes / (streamed_bytes(model) + cache)
    show("  DDR bytes over weights and live cache", f"{ratio:.3f}")
    if step.modelled_seconds:
        show("  modelled, not measured: tokens a second", f"{1 / step.modelled_seconds:.1f}")


def skip_ahead(model: npu.models.Model, device: SkippingDevice, steps: int) -> None:
    device.idle = True
    model.prefill(list(range(steps)))
    device.idle = False


def show_memory(model: npu.models.Model) -> None:
    packed = sum(tensor.nbytes for tensor in leaves(model.weights) if tensor is not None)
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    show("packed weights", f"{packed / 1e9:.2f} GB")
    show("peak memory", f"{peak / 1e9:.2f} GB")


def give_to_aiecc(model: npu.models.Model, with_streams: bool) -> bool:
    """A stream has tens of thousands of operations, on which aiecc spends many minutes."""
    import accept  # Only this needs all that it imports.

    aiecc, opt, verdicts = find_aiecc(), accept.acceptance.find_opt(), []
    if aiecc.path is None or opt is None:
        sys.exit(f"PATH must hold LLVM's opt-21 or later, and aiecc: {aiecc.remedy}")
    for name, kernel, arguments in reversed(model.versions()):
        executable = kernel.compile(*arguments, **model.setup.options)
        designs = [(each.text, b"") for each in executable.configurations]
        if with_streams:
            dispatches = executable.dispatches(*arguments)[: accept.DISPATCHES]
            designs = [(design_text(each), each.stream.tobytes()) for each in dispatches]
        for design in designs:
            labelled = accept.Design(name, executable.target, *design)
            verdicts.append(accept.judge(labelled, aiecc, opt))
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or a Hugging Face name, in place of the 1B shape")
    parser.add_argument("--weights", default="bf16")
    parser.add_argument("--kv-cache", default="bf16")
    parser.add_argument("--target", default="npu2")
    parser.add_argument("--accept", choices=("configurations", "streams"), help="only run aiecc")
    options = parser.parse_args()
    device = SkippingDevice()
    with tempfile.TemporaryDirectory() as folder, use_device(device):
        os.environ["NPUC_CACHE_DIR"] = os.path.join(folder, "cache")
        Path(folder, "config.json").write_text(json.dumps(LLAMA_1B))
        model = npu.models.load(
            options.model or folder,
            options.weights,
            seed=None if options.model else 0,
            kv_cache=options.kv_cache,
            target=options.target,
        )
        if options.accept:
            sys.exit(not give_to_aiecc(model, options.accept == "streams"))
        name = options.model or "Llama 3.2 1B's shape"
        print(f"{name}, {options.weights}, {options.target}, on the simulator (measured)")
        compile_cold(model)
        simulate_step(model)
        skip_ahead(model, device, POSITIONS - 2)
        simulate_step(model)
        show_memory(model)


if __name__ == "__main__":
    main()
