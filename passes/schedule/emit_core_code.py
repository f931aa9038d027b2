"""Writes, for each scheduled part, the code that a core runs for one tile."""

from npuc.dialect.context import error_at
from npuc.dialect.core_code import TileCode
from npuc.dialect.mlir import ir
from npuc.dialect.ops.core import CoreCodeOp, build_code
from npuc.dialect.ops.schedule import PartOp, PlanOp
from npuc.passes.schedule.base import PlanPass, Setting
from npuc.passes.schedule.code.emitter import emit


class EmitCoreCode(PlanPass):
    """Write each part's routine as calls of tile functions, on addresses in a core."""

    name = "npu-emit-core-code"

    def rewrite(self, op: PartOp, plan: PlanOp, setting: Setting) -> None:
        if not op.inner(CoreCodeOp.OPERATION_NAME):
            code = emit(setting.tiling(op))
            with ir.InsertionPoint(op.body):
                build_code(code)


def code_of(op: PartOp) -> TileCode:
    for code in op.inner(CoreCodeOp.OPERATION_NAME):
        return code.code()  # type: ignore[no-any-return]
    raise error_at(op, "this part has no code; run npu-emit-core-code first")
