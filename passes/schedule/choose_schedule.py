"""Gives each part a schedule: the one that the user pinned, or the best that the search finds."""

from npuc.dialect.ops.schedule import PartOp, PlanOp
from npuc.dialect.plan_ir import set_fields
from npuc.dialect.plans import Part
from npuc.passes.schedule.base import PlanPass, Setting
from npuc.passes.schedule.search.candidates import Choice, pinned, search


class ChooseSchedule(PlanPass):
    """Choose each part's tile sizes, placement and buffering, or check those that it was given."""

    name = "npu-choose-schedule"

    def rewrite(self, op: PartOp, plan: PlanOp, setting: Setting) -> None:
        part = op.header()
        choice, loops = choice_for(part, setting), setting.nest(part).described()
        set_fields(
            op, schedule=choice.schedule, loops=loops, warning=choice.warning or part.warning
        )


def choice_for(part: Part, setting: Setting) -> Choice:
    nest = setting.nest(part)
    if (schedule := part.schedule or nest.routine.schedule) is not None:
        return pinned(nest, setting.configuration, schedule)
    return search(nest, setting.configuration, setting.cost)
