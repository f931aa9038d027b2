"""Cuts each part into waves, and says in which order they run."""

from npuc.dialect.mlir import ir
from npuc.dialect.ops.dma import WaveOp, build_wave
from npuc.dialect.ops.schedule import PartOp, PlanOp, build_sweep
from npuc.dialect.plan_ir import set_fields
from npuc.passes.schedule.base import PlanPass, Setting
from npuc.passes.schedule.emit_core_code import code_of
from npuc.passes.schedule.search.estimate import estimate
from npuc.passes.schedule.waves.rounds import rounds_of


class FormWaves(PlanPass):
    """Group each part's rounds into waves, without the tiles that a mask leaves empty."""

    name = "npu-form-waves"

    def rewrite(self, op: PartOp, plan: PlanOp, setting: Setting) -> None:
        if op.inner(WaveOp.OPERATION_NAME):
            return
        tiling, header = setting.tiling(op), plan.header()
        rounds, cycles = rounds_of(tiling, code_of(op)), estimate(tiling).cycles
        mask, integers, spans = rounds.mask, dict(header.integers), None
        if mask and all(n in integers for band in mask.bands for n, _ in band.scalars):
            spans = mask.spans(integers, cycles if header.varying else None)
        waves, sweeps = rounds.placed(spans)
        set_fields(op, cycles=cycles, strides=tiling.nest.strides, mask=mask)
        with ir.InsertionPoint(op.body):
            for wave in waves:
                build_wave(wave)
            for sweep in sweeps:
                build_sweep(sweep)
