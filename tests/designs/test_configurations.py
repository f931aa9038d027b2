"""The lowered configuration: sound, stable as text, and as large as its estimate says."""

import pytest
from designs.configurations import configuration_of

from npuc.dialect.aie import configuration_text, device_of, estimate, parse_design, verify_design
from npuc.dialect.errors import NpuError
from npuc.dialect.skeleton import STANDARD
from npuc.dialect.target import TARGETS
from npuc.passes.core.footprint import fits, footprint, program_bytes, stack_bytes
from npuc.passes.core.library import tile_functions

FUNCTIONS = ("mma.bf16", "unary.exp_f32", "unary.sigmoid_f32", "ternary.where", "store.bf16")


def test_every_tile_function_passes_the_verifier(target: str) -> None:
    groups = [tuple(tile_functions(TARGETS[target]))]
    while groups:
        names = groups.pop()
        if len(names) > 1 and not fits(names, TARGETS[target]):
            groups += [names[::2], names[1::2]]
            continue
        module = parse_design(configuration_of(names, TARGETS[target]).text)
        verify_design(module.operation, TARGETS[target])


def test_the_text_survives_parsing_unchanged(target: str) -> None:
    text = configuration_of(FUNCTIONS, TARGETS[target]).text
    module = parse_design(text)
    assert configuration_text(module.operation) == text
    assert '"func.call"' in text
    assert "deferred" not in text
    assert "loc(" not in text


def test_the_footprint_is_the_estimate_of_the_lowered_design(target: str) -> None:
    module = parse_design(configuration_of(FUNCTIONS, TARGETS[target]).text)
    lowered = estimate(device_of(module.operation), TARGETS[target])
    assert footprint(FUNCTIONS, TARGETS[target]) == lowered


def test_a_shared_subroutine_counts_once(target: str) -> None:
    def cost(name: str, beside: list[str]) -> int:
        sizes = [program_bytes(names, TARGETS[target]) for names in (beside, [*beside, name])]
        return sizes[1] - sizes[0]

    assert (
        0 < cost("unary.exp_f32", ["unary.sigmoid_f32"]) < cost("unary.exp_f32", ["unary.copy"]) / 2
    )


def test_the_whole_library_needs_several_configurations(target: str) -> None:
    names = tile_functions(TARGETS[target])
    assert not fits(names, TARGETS[target])
    assert fits(FUNCTIONS, TARGETS[target])
    assert stack_bytes(FUNCTIONS, TARGETS[target]) == STANDARD.stack_bytes
    assert stack_bytes(names, TARGETS[target]) > footprint(names, TARGETS[target]).stack_bytes


@pytest.mark.parametrize("text", ["aie.device(npu2) {}", '"aie.device"('])
def test_text_that_is_no_generic_design_is_refused(text: str) -> None:
    with pytest.raises(NpuError, match="not an AIE design in MLIR's generic form"):
        parse_design(text)
