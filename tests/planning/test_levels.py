"""The levels below a step as IR: what can be said in them, and what is refused."""

import random
import re

import numpy as np
import pytest

import npuc as npu
from npuc import opt
from npuc.dialect.context import parse_module, print_module
from npuc.dialect.dtypes import i32
from npuc.dialect.plan_ir import plan_ops, read_plan
from npuc.dialect.routine import Loop, Node, Routine, along
from npuc.dialect.routine_ir import rewrite_routines
from npuc.passes.pipeline import PIPELINE, run_passes
from npuc.runtime.options import Options
from npuc.runtime.stream.encoder import stream_bytes

TILED = next(n for n, each in enumerate(PIPELINE, 1) if each.name == "npu-tile")


def with_edit(kernel, arguments, edit):
    """The kernel as an executable, with `edit` applied to its IR as npu-tile leaves it."""
    module = parse_module(kernel.ir(*arguments))
    run_passes(module, PIPELINE[:TILED])
    module = edit(module)
    run_passes(module, PIPELINE[TILED:])
    return npu.Executable(print_module(module), kernel.signature_for(*arguments), Options())


def replacing(*pairs):
    def edit(module):
        text = print_module(module, locations=False)
        for old, new in pairs:
            assert old in text, text
            text = text.replace(old, new)
        return parse_module(text)

    return edit


def test_an_indexing_map_may_add_loops():
    @npu.jit
    def weighted(x, taps, out):
        out[:] = npu.sum(x[:, None] * taps, axis=1)

    x, taps, out = (
        np.arange(71, dtype=np.int32),
        np.arange(8, dtype=np.int32),
        np.zeros(71, np.int32),
    )
    sliding = "() {indexing = #map}", "() {indexing = affine_map<(d0, d1) -> (d0 + d1)>}"
    with_edit(weighted, (x, taps, out), replacing(sliding, ("size = 71", "size = 64")))(
        x, taps, out
    )
    np.testing.assert_array_equal(out[:64], np.correlate(x, taps))
    with pytest.raises(npu.NpuError, match=r"\[77\] lies outside"):
        with_edit(weighted, (x, taps, out), replacing(sliding))(x, taps, out)


def test_an_ordered_loop_carries_state_from_row_to_row():
    def running_sum(old):
        carry, row = Node("carry", i32, "kn"), Node("load", i32, "kn", indexing=along((0, 1)))
        total = Node("map", i32, "kn", (carry, row), fn="add")
        last = Node("final", i32, "kn", (Node("update", i32, "kn", (carry, total)),))
        stores = (
            Node("store", i32, "kn", (total,), 1, along((0, 1))),
            Node("store", i32, "kn", (last,), 1, along((-1, 1))),
        )
        loops = Loop("ordered", 9, roles="k"), Loop("parallel", 100, roles="n")
        return [Routine(old.name, loops, stores)]

    def edit(module):
        with module.context:
            rewrite_routines(module, running_sum)
        return module

    @npu.jit
    def doubled(x):
        return x + x

    x = np.arange(900, dtype=np.int32).reshape(9, 100)
    got, sums = with_edit(doubled, [x], edit)(x), np.cumsum(x, 0)
    np.testing.assert_array_equal(got, [sums[-1], *sums[1:]])  # The second store is of row 0.


def test_a_configuration_may_have_another_skeleton():
    skeleton = "{slot_bytes = array<i64: 2048, 4096, 1024>, code_bytes = 1536, stack_bytes = 1024}"
    edit = replacing(
        ("module {", f"module attributes {{npu.skeleton = #npu.skeleton<{skeleton}>}} {{")
    )
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 150, 150)).astype(npu.bf16)
    executable = with_edit(npu.kernels.matmul, (a, b), edit)
    assert executable.configurations[0].skeleton.work_bytes > 48_000
    np.testing.assert_array_equal(executable(a, b), npu.kernels.matmul.reference(a, b))


SOURCE = """dim N
kernel attend(q: bf16[4, 16], k: bf16[N, 16], at: Index):
    scores = where(arange(k.shape[0]) <= at, q @ k.T, -inf)
    return softmax(scores) @ k
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("levels")

    def run_opt(text, *flags, suffix="mlir"):
        (folder / f"in.{suffix}").write_text(text)
        sizes = "--dim", "N=9000", "--dim", "at=8999"
        status = opt.main([str(folder / f"in.{suffix}"), *sizes, *flags, "-o", str(folder / "out")])
        return None if status else (folder / "out").read_text()

    return run_opt


def test_npu_opt_and_the_runtime_make_the_same_plan(run, tmp_path):
    module = parse_module(run(SOURCE, "--npu-pipeline", "--npu-schedule", suffix="npu"))
    (plan,) = map(read_plan, plan_ops(module))
    (tmp_path / "attend.npu").write_text(SOURCE)
    arguments = np.zeros((4, 16), npu.bf16), np.zeros((9000, 16), npu.bf16), 8999
    executable = npu.load(tmp_path / "attend.npu").attend.compile(*arguments)
    (dispatch,) = executable.dispatches(*arguments)
    assert len(plan.parts) > 1
    assert plan.parts == tuple(source.part for source in dispatch.sources)
    assert stream_bytes(dispatch.commands, executable.target) == dispatch.stream.tobytes()


LEVELS = {  # The passes that make it, the op whose text is damaged, and the passes that follow.
    "tiles": (
        ["--npu-simplify", "--npu-fuse", "--npu-tile"],
        "npu.routine",
        ["--npu-expand-softmax", "--npu-split-reductions", "--npu-legalize-types"],
    ),
    "schedules": (
        ["--npu-pipeline", "--npu-bind-sizes", "--npu-choose-schedule"],
        "npu.plan",
        ["--npu-schedule"],
    ),
    "code": (
        [
            "--npu-pipeline",
            "--npu-bind-sizes",
            "--npu-choose-schedule",
            "--npu-emit-core-code",
            "--npu-form-waves",
        ],
        "npu.plan",
        ["--npu-assign-dma"],
    ),
}


@pytest.mark.parametrize("level", LEVELS)
def test_damaged_ir_is_taken_or_refused_at_a_line(run, capsys, level):
    before, op, after = LEVELS[level]
    text, choose, refused = run(SOURCE, *before, suffix="npu"), random.Random(0), 0
    tokens = list(re.compile(r'(?<= )\d+\b|"\w+"|\w+(?= =)').finditer(text, text.index(f'"{op}"')))
    for token in choose.sample(tokens, 6):
        other = (
            choose.choice(["0", "-1", "99999999999"])
            if token[0].isdigit()
            else choose.choice(tokens)[0]
        )
        if run(text[: token.start()] + other + text[token.end() :], *after) is None:
            assert re.search(r"in\.mlir:\d+:\d+: ", capsys.readouterr().err)
            refused += 1
    assert refused
