"""Turns a design's cores into machine code.

Each function is compiled alone and named by a digest of its content, so configurations share what
they have in common. Cores that differ only in buffers, locks and integer constants share one body.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from npuc.dialect.generic.tree import Operation, Value
from npuc.simulator.cores import modules
from npuc.simulator.cores.analysis import Outline, mode_of, outline
from npuc.simulator.cores.emitter import Mode
from npuc.simulator.cores.sums import link_sums
from npuc.simulator.design import CORE_REACH, Buffer, Core, Design, Lock
from npuc.simulator.errors import DesignError
from npuc.simulator.native.jit import CodeCache, callable_at, link


@dataclass(frozen=True)
class CoreCode:
    address: int
    frame_bytes: int
    parameters: tuple[int | Buffer | Lock, ...]  # The start of the frame.


@dataclass
class Program:
    cores: dict[Core, CoreCode] = field(default_factory=dict)
    functions: dict[int, Operation] = field(default_factory=dict)  # By the ids that faults give.


def compile_cores(
    design: Design, engine: Mapping[str, int], stand_ins: Collection[str], cache: CodeCache | None
) -> Program:
    shared = {**engine, **link_sums(design.target.architecture, cache)}
    linker = _Linker(design, shared, stand_ins, cache)
    groups: dict[tuple[str, Mode], dict[Core, Outline]] = defaultdict(dict)
    for core in design.cores:
        shape = outline(core.program)
        groups[shape.text, mode_of(core.program, design.target)][core] = shape
    for (_, mode), group in groups.items():
        linker.link_cores(group, mode)
    return linker.program


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _identity(digest: str) -> int:
    return int(digest[:15], 16)


@dataclass
class _Linker:
    design: Design
    engine: Mapping[str, int]
    stand_ins: Collection[str]
    cache: CodeCache | None
    program: Program = field(default_factory=Program)
    linked: dict[tuple[str, Mode], tuple[str, int] | None] = field(default_factory=dict)

    def link(
        self,
        root: Operation,
        digest: str,
        build: Callable[[], Any],
        exports: list[str],
        imports: Mapping[str, int],
    ) -> dict[str, int]:
        try:
            return link(digest, build, exports, {**self.engine, **imports}, self.cache)
        except (RuntimeError, KeyError, IndexError, TypeError, ValueError) as error:
            reason = str(error).strip().splitlines()[:3]
            raise DesignError(
                f"{root.name} is ill-formed: {' '.join(reason)}", root.line
            ) from error

    def function(self, name: str, mode: Mode) -> tuple[str, int]:
        """The digest and the address."""
        op = self.design.functions.get(name)
        if op is None:
            raise DesignError(f"a core calls {name}, which is not declared")
        if not op.body and name not in self.stand_ins:
            raise DesignError(f"{name} has no body; supply a Python function for it", op.line)
        if (name, mode) in self.linked:
            if done := self.linked[name, mode]:
                return done
            raise DesignError(f"the simulator does not support recursion, as in {name}", op.line)
        self.linked[name, mode] = None
        shape = outline(op)
        self.check_calls(op)
        callees = {callee: self.function(callee, mode) for callee in shape.callees}
        digest = _digest(
            name,
            op.attributes["function_type"],
            shape.text,
            [value.constant for value in shape.constants],
            [callee for callee, _ in callees.values()],
            mode,
        )
        imports = {modules.import_name(callee): found[1] for callee, found in callees.items()}

        def build() -> Any:
            return modules.function_module(op, _identity(digest), mode)

        result = digest, self.link(op, digest, build, [modules.ENTRY], imports)[modules.ENTRY]
        self.linked[name, mode] = result
        self.program.functions[_identity(digest)] = op
        return result

    def check_calls(self, root: Operation) -> None:
        """LLVM sees each function alone, so it cannot."""
        for op in root.walk():
            if op.name == "func.call" and (
                callee := self.design.functions.get(op.attributes["callee"])
            ):
                types = [v.type for v in op.operands], [v.type for v in op.results]
                if types != modules.function_type(callee):
                    raise DesignError(f"the call does not match {op.attributes['callee']}", op.line)

    def link_cores(self, group: dict[Core, Outline], mode: Mode) -> None:
        first, shape = next(iter(group.items()))
        self.check_calls(first.program)
        columns = zip(
            *([v.constant for v in each.constants] for each in group.values()), strict=True
        )
        common = [column[0] if len(set(column)) == 1 else None for column in columns]
        varying = [position for position, number in enumerate(common) if number is None]
        digest = _digest(shape.text, common, mode)
        callees = [self.function(name, mode)[1] for name in shape.callees]

        def build() -> Any:
            values = [*shape.outer, *(shape.constants[position] for position in varying)]
            return modules.core_module(
                first.program, values, shape.callees, _identity(digest), mode
            )

        found = self.link(first.program, digest, build, [modules.ENTRY, modules.FRAME_BYTES], {})
        frame_bytes = callable_at(found[modules.FRAME_BYTES], 0)()
        for core, own in group.items():
            numbers = [own.constants[position].constant or 0 for position in varying]
            parameters = (*callees, *self.resources(core, own), *numbers)
            self.program.cores[core] = CoreCode(found[modules.ENTRY], frame_bytes, parameters)

    def is_lock(self, value: Value) -> bool:
        """In machine code a lock is an address, so no other number may pass for one."""
        if value.owner and value.owner.name == "arith.select":
            return all(map(self.is_lock, value.owner.operands[1:]))
        if value.owner and value.owner.name in ("scf.if", "scf.index_switch"):
            position = value.owner.results.index(value)
            ends = [block.operations[-1] for region in value.owner.regions for block in region]
            return all(self.is_lock(end.operands[position]) for end in ends)
        return isinstance(self.design.resources.get(value), Lock)

    def resources(self, core: Core, shape: Outline) -> list[Buffer | Lock]:
        for op in core.program.walk():
            if op.name == "aie.use_lock" and not self.is_lock(op.operands[0]):
                raise DesignError("the simulator needs an aie.lock here, not a number", op.line)
        found = []
        for value in shape.outer:
            resource = self.design.resources.get(value)
            if resource is None:
                raise DesignError(f"the core uses {value.owner}", core.program.line)
            east, north = resource.tile.column - core.tile.column, resource.tile.row - core.tile.row
            if (east, north) not in CORE_REACH or resource.tile.kind != core.tile.kind:
                raise DesignError(f"{core.tile} cannot reach {resource.tile}", core.program.line)
            found.append(resource)
        return found
