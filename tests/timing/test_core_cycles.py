"""What cores are charged, and how the model follows their control flow without values."""

import operator
from collections.abc import Callable

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulator.handmade import CORE, WORDS, Design, constant, one_core

import npuc as npu
from npuc.dialect.core.instructions import JUMP_CYCLES, LOAD_LATENCY
from npuc.dialect.machines import MACHINES
from npuc.runtime.execution.simulation import Simulation

HERTZ = MACHINES["strix"].clock_hertz
F32, BF16 = "vector<16xf32>", "vector<16xbf16>"
TYPE = "memref<2048xf32>"


def modelled(design: Design, **options: object) -> npu.Profile:
    simulation = Simulation(str(design), **options)  # type: ignore[arg-type]
    with npu.profile(run=False) as profile:
        simulation(*map(simulation.zeros, range(2)))
    return profile


def cycles_in(profile: npu.Profile, function: str = "work") -> int:
    return round(profile.timing.total.functions[function] * HERTZ)


def design_of(body: str, type_: str = TYPE, others: str = "") -> Design:
    constants = "".join(f"%c{n} = arith.constant {n} : index\n" for n in (0, 1, 2, 16, 32, 48, 64))
    source = (
        f"{others} func.func @work(%in: {type_}, %out: {type_}) {{\n{constants}{body}\nreturn}}"
    )
    return one_core(source, types=(type_, type_), hosts=(type_, type_))


def cycles(body: str, type_: str = TYPE) -> int:
    design = design_of(body, type_)
    length = int(type_.partition("<")[2].partition("x")[0])
    design.exchange(length, length)
    return cycles_in(modelled(design))


def each_iteration(loop: str, type_: str = TYPE) -> float:
    """The loop runs to %n."""
    few, many = (cycles(f"%n = arith.constant {n} : index\n{loop}", type_) for n in (10, 1010))
    return (many - few) / 1000


def test_a_loop_that_loads_and_stores_takes_its_whole_chain_each_time() -> None:
    type_ = "memref<2048xbf16>"
    loop = f"""scf.for %i = %c0 to %n step %c1 {{
      %x = vector.load %in[%i] : {type_}, {BF16}
      %y = arith.addf %x, %x : {BF16}
      vector.store %y, %out[%i] : {type_}, {BF16}
    }}"""
    assert each_iteration(loop, type_) == pytest.approx(19, abs=0.01)  # 18 in elementwise-04.


def sums(count: int) -> str:
    """A loop that adds a loaded vector to each of `count` accumulators."""
    names = range(count)
    types = ", ".join([F32] * count)
    return f"""%zero = arith.constant dense<0.0> : {F32}
    %r:{count} = scf.for %i = %c0 to %n step %c1
        iter_args({", ".join(f"%a{n} = %zero" for n in names)}) -> ({types}) {{
      %x = vector.load %in[%i] : {TYPE}, {F32}
      {" ".join(f"%b{n} = arith.addf %a{n}, %x : {F32}" for n in names)}
      scf.yield {", ".join(f"%b{n}" for n in names)} : {types}
    }}"""


@pytest.mark.parametrize(("accumulators", "expected"), [(1, 3), (4, 4), (7, 7)])
def test_a_loop_without_stores_is_bound_by_a_recurrence_or_a_slot(
    accumulators: int, expected: int
) -> None:
    assert each_iteration(sums(accumulators)) == pytest.approx(expected, abs=0.01)


def test_two_loads_go_in_one_cycle_unless_they_meet_in_a_bank() -> None:
    loads = " ".join(f"%x{n} = vector.load %in[%i] : {TYPE}, {F32}" for n in range(6))
    assert each_iteration(f"scf.for %i = %c0 to %n step %c1 {{ {loads} }}") == pytest.approx(
        4, abs=0.01
    )


def test_a_loop_costs_the_same_in_closed_form_as_when_it_runs() -> None:
    """The inner bound is 64 either way, but in the second case it seems to follow the counter."""
    nest = f"""scf.for %i = %c0 to %c48 step %c1 {{
      %bound = arith.maxsi %c64, SOURCE : index
      scf.for %j = %c0 to %bound step %c2 {{
        %x = vector.load %in[%j] : {TYPE}, {F32}
        vector.store %x, %out[%j] : {TYPE}, {F32}
      }}
    }}"""
    closed, run = (cycles(nest.replace("SOURCE", source)) for source in ("%c1", "%i"))
    assert closed == run > 48 * 32 * LOAD_LATENCY


def test_a_huge_loop_is_not_run() -> None:
    nest = """%n = arith.constant 40000 : index
    scf.for %i = %c0 to %n step %c1 { scf.for %j = %c0 to %n step %c1 { } }"""
    assert cycles(nest) == pytest.approx(40000**2, rel=1e-3)


def steered(body: str, *parameters: int) -> Design:
    """`body` finds the parameters, which the stream writes, in %out."""
    design = design_of(body, WORDS)
    for index, value in enumerate(parameters):
        name, line = constant(value)
        design.sequence += (
            f'{line}"aiex.npu.rtp_write"({name}) <{{buffer = @dst, index = {index} : ui32}}>'
            " : (i32) -> ()\n"
        )
    design.exchange(64, 64)
    return design


def unsigned(function: Callable[[int, int], int]) -> Callable[[int, int], int]:
    return lambda a, b: function(a % 2**32, b % 2**32)


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "subi": operator.sub,
    "muli": operator.mul,
    "xori": operator.xor,
    "floordivsi": operator.floordiv,
    "ceildivsi": lambda a, b: -(-a // b),
    "remsi": lambda a, b: int(np.fmod(a, b)),
    "divui": unsigned(operator.floordiv),
    "minui": unsigned(min),
    "maxsi": max,
}
_integers = st.integers(-1000, 1000)


@settings(max_examples=25)
@given(st.sampled_from(sorted(OPERATIONS)), _integers, _integers.filter(bool))
def test_loop_bounds_follow_what_the_stream_wrote(name: str, a: int, b: int) -> None:
    body = f"""%a = memref.load %out[%c0] : {WORDS}
    %b = memref.load %out[%c1] : {WORDS}
    %x = arith.{name} %a, %b : i32
    %byte = arith.trunci %x : i32 to i8
    %n = arith.index_castui %byte : i8 to index
    scf.for %i = %c0 to %n step %c1 {{ }}"""
    found, base = (cycles_in(modelled(steered(body, *pair))) for pair in ((a, b), (0, 1)))
    assert found - base == OPERATIONS[name](a, b) % 256 - OPERATIONS[name](0, 1) % 256


def test_branches_between_blocks_are_followed() -> None:
    body = f"""%word = memref.load %out[%c0] : {WORDS}
    %n = arith.index_cast %word : i32 to index
    cf.br ^head(%c0 : index)
    ^head(%i: index):
    %more = arith.cmpi slt, %i, %n : index
    %next = arith.addi %i, %c1 : index
    cf.cond_br %more, ^head(%next : index), ^done
    ^done:"""
    few, many = (cycles_in(modelled(steered(body, trips))) for trips in (5, 105))
    assert many - few == 100 * (JUMP_CYCLES + 2)  # The comparison and the sum come first.


def test_wild_addresses_and_divisors_do_no_harm() -> None:
    body = f"""%a = memref.load %out[%c0] : {WORDS}
    %zero = memref.load %out[%c1] : {WORDS}
    %far = arith.index_cast %a : i32 to index
    memref.store %a, %out[%far] : {WORDS}
    %x = memref.load %in[%far] : {WORDS}
    %y = arith.remsi %x, %zero : i32
    %n = arith.index_cast %y : i32 to index
    scf.for %i = %c0 to %n step %c1 {{ }}"""
    assert cycles_in(modelled(steered(body, -(2**31), 0))) < 100


def test_a_function_that_never_returns_is_reported() -> None:
    body = """%true = arith.constant true
    scf.while : () -> () { scf.condition(%true) } do { scf.yield }"""
    with pytest.raises(npu.NpuError, match=r"runaway loop: core \(0, 2\)"):
        modelled(steered(body)).modelled_seconds  # noqa: B018


def test_a_declared_kernel_needs_its_cycles() -> None:
    design = one_core(f"func.func private @work({WORDS}, {WORDS})")
    design.exchange(256, 256)
    kernels = {"work": lambda source, result: None}
    assert cycles_in(modelled(design, kernels=kernels, kernel_cycles={"work": 900})) == 4 * 900
    profile = modelled(design, kernels=kernels)
    assert "no modelled time" in str(profile)
    with pytest.raises(npu.NpuError, match="only declares work"):
        profile.modelled_seconds  # noqa: B018
    with pytest.raises(npu.NpuError, match="work cannot take -1 cycles"):
        modelled(design, kernels=kernels, kernel_cycles={"work": -1}).modelled_seconds  # noqa: B018


def test_a_core_is_busy_for_what_its_functions_take() -> None:
    design = one_core()
    design.exchange(256, 256)
    (dispatch,) = modelled(design).timing.dispatches
    assert dispatch.busy[CORE] == pytest.approx(sum(dispatch.steps[0].functions.values()), rel=0.01)
