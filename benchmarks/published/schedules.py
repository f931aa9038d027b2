"""The inner loops of npuc's products, as the model of a core schedules them."""

from collections import defaultdict

from npuc.dialect.core.schedule import Turn
from npuc.dialect.target import NPU1, Target
from npuc.passes.core.footprint import loops_of

# The most MAC/cycle of a published kernel that Peano built, and its row. npu1 has none for i8.
BEST_BY_PEANO = {
    ("npu1", "bf16"): (43, "core_kernel-13"),
    ("npu2", "i8"): (237.5, "core_kernel-14"),
    ("npu2", "bfp16"): (145, "gemm-29"),
    ("npu2", "bf16"): (24.6, "gemm-24"),
}
SHOWN = ((NPU1, "bf16"), (NPU1, "i8"))


def quickest_turn(target: Target, operands: str) -> Turn:
    turns = [t for width in ("", ".x2", ".x4") for t in loops_of(f"mma.{operands}{width}", target)]
    return max(turns, key=rate)


def rate(turn: Turn) -> float:
    return turn.cost.macs / turn.cost.cycles


def listing(target: Target, operands: str) -> str:
    """A line for each bundle. A register is a letter for its file, and the number of its value."""
    turn, names, bundles = quickest_turn(target, operands), {}, defaultdict(list)

    def name(register):
        return names.setdefault(register, f"{register.file.name[0].lower()}{len(names)}")

    for cycle, each in sorted(turn.placement.issued, key=lambda pair: pair[0]):
        if each.name:
            inputs = ",".join(map(name, each.inputs))
            output = f"{name(each.output)}=" if each.output else ""
            bundles[cycle].append(f"{output}{each.name}({inputs})")
    lines = (f"{n:3} {' ; '.join(bundles[n]) or 'nop'}" for n in range(turn.bundles))
    return (
        f"## {operands} on {target.name}\n\n{turn.cost.macs:,} MACs in {turn.bundles} bundles, or "
        f"{turn.cost.cycles:.0f} cycles with bank conflicts: {rate(turn):.0f} MAC/cycle.\n\n"
        + "\n".join(["```text", *lines, "```\n"])
    )


def listings() -> str:
    return "\n".join(listing(*each) for each in SHOWN)
