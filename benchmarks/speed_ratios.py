"""The rows of bench_speed.py that set one modelled time against another, the host's included."""

import json
from functools import partial

import numpy as np
from bench_decoder import LLAMA_1B, POSITIONS
from speed_measured import SMALL_MODEL, IdleDevice
from speed_modelled import EARLIER_CALLS, linear

import npuc as npu
from npuc.models import Checkpoint
from npuc.models.engine import Span
from npuc.runtime.devices import use_device

LONG_CONTEXT = 32_768


@npu.jit
def layer(x, w, bias, activation=None):
    y = x @ w.T + bias
    return y if activation is None else activation(y)


def profiled(kernel, *arguments, **options):
    with npu.options(**options):
        for _ in range(EARLIER_CALLS + 1):
            with npu.profile() as profile:
                kernel(*arguments)
    return profile


def row(name, first, second):
    times = [(each.modelled_seconds, each.host_seconds) for each in (first, second)]
    alone, with_host = times[0][0] / times[1][0], sum(times[0]) / sum(times[1])
    return (
        name,
        f"{times[0][0] * 1e3:.3g} + {times[0][1] * 1e3:.2g} ms",
        f"{alone:.2f}",
        f"{with_host:.2f}",
    )


def step_of(config, context=POSITIONS, **settings):
    """A function that profiles a step of so many tokens and sequences at the end of the context."""
    device = IdleDevice()  # Its results are whatever its memory held, so each model needs its own.
    with use_device(device):
        engine = npu.models.load(config, "q4_0", context, seed=0, **settings)._pool.engine
    each = engine.setup.pages_each

    def step(count, sequences=1):
        for back in reversed(range(EARLIER_CALLS + 1)):
            pages = (list(range(n * each, (n + 1) * each)) for n in range(sequences))
            spans = [Span([back] * count, context - count - back, own) for own in pages]
            with use_device(device), npu.profile() as profile:
                engine.decode(spans)
        return profile

    return step


def kernel_rows():
    def product(dtype):
        return profiled(
            linear, np.ones((1024, 1024), dtype), npu.to_device(np.ones((1024,) * 2, dtype))
        )

    narrow = product(npu.bf16)
    yield row("f32 product of 1024³, over bf16's", product(npu.f32), narrow)
    yield row("f16 product of 1024³, over bf16's", product(npu.f16), narrow)
    x, *weights = (np.ones(shape, npu.bf16) for shape in ((1024, 768), (3072, 768), (3072,)))
    run = partial(profiled, layer, x, *map(npu.to_device, weights), precision="fast")
    yield row("Linear layer 1024×768×3072 with GELU, over the layer; fast", run(npu.gelu), run())


def model_rows():
    for precision in ("exact", "fast"):
        step = step_of(LLAMA_1B, precision=precision, sequences=4)
        one = step(1)
        yield row(f"1B in q4_0, a step of four tokens over one of one; {precision}", step(4), one)
        yield row(f"The same for four sequences; {precision}", step(1, 4), one)
    i8, bf16 = (
        step_of(LLAMA_1B, LONG_CONTEXT, kv_cache=cache, precision="fast")(1)
        for cache in ("int8", "bf16")
    )
    yield row("Its decode at 32,768 positions, int8 cache over bf16; fast", i8, bf16)
    small = step_of(
        json.loads((Checkpoint(SMALL_MODEL).folder / "config.json").read_text()), precision="fast"
    )(1)
    seconds, bound = small.modelled_seconds, small.roofline_seconds
    ratios = (f"{each / bound:.2f}" for each in (seconds, seconds + small.host_seconds))
    yield (
        "SmolLM2 decode in q4_0, over its roofline; fast",
        f"{seconds * 1e3:.3g} + {small.host_seconds * 1e3:.2g} ms",
        *ratios,
    )


def ratio_rows(with_models):
    with use_device(IdleDevice()):
        yield from kernel_rows()
    if with_models:
        yield from model_rows()
