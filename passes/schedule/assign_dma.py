"""Gives each wave its memtile buffers, its descriptors and locks, and the cores' assembled code."""

from npuc.dialect.context import error_at
from npuc.dialect.ops.base import body_of
from npuc.dialect.ops.dma import WaveOp
from npuc.dialect.ops.schedule import PartOp, PlanOp
from npuc.passes.schedule.base import PlanPass, Setting
from npuc.passes.schedule.emit_core_code import code_of
from npuc.passes.schedule.waves.rounds import rounds_of


class AssignDma(PlanPass):
    """Write each wave's transfers, once for all the columns that are alike."""

    name = "npu-assign-dma"

    def rewrite(self, op: PartOp, plan: PlanOp, setting: Setting) -> None:
        waves = op.inner(WaveOp.OPERATION_NAME)
        if not waves:
            raise error_at(op, "this part has no waves; run npu-form-waves first")
        rounds = rounds_of(setting.tiling(op), code_of(op))
        for wave in waves:
            if not body_of(wave):
                if fault := rounds.fault(wave.header()):
                    raise error_at(wave, f"this wave {fault}")
                wave.fill(rounds.transfers(wave.header()), list(op.body.arguments))
