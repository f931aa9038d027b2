"""One ATen graph, from its rewriting to its calls."""

import warnings
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node
from tqdm import tqdm

from npuc.dialect.errors import HintWarning, NpuError
from npuc.torch import layouts, reports
from npuc.torch.folding import Folded, constant_nodes
from npuc.torch.nodes import has_floats
from npuc.torch.partition import partition
from npuc.torch.products import restore_products
from npuc.torch.settings import Settings
from npuc.torch.simplify import simplify
from npuc.torch.subgraph import Subgraph
from npuc.torch.support import Support
from npuc.torch.updates import update_in_place, written_arguments
from npuc.torch.weights import FORMAT, WEIGHTS

WORTH_A_NOTE = 10**8  # Multiplications in f32 or f16, which take milliseconds.


class CompiledGraph:
    """`resident` are the arguments that stay from call to call: parameters and buffers."""

    def __init__(self, module: GraphModule, resident: set[Node], settings: Settings) -> None:
        # Only a terminal shows it, and only once compiling has taken a while.
        stages = tqdm(desc="npuc: compiling", total=3, delay=2, disable=None, leave=False)
        with stages:
            self._compile(module, resident, settings, stages.update)

    def _compile(
        self,
        module: GraphModule,
        resident: set[Node],
        settings: Settings,
        advance: Callable[[], object],
    ) -> None:
        graph = module.graph
        weights = resident - written_arguments(graph)
        simplify(graph)
        restore_products(graph)
        layouts.fold_batch_norms(graph, weights)
        if settings.narrows_products:
            layouts.narrow_products(graph)
        layouts.arrange_weights(graph, weights, settings.weights)
        wide = sum(
            map(layouts.multiplications, filter(layouts.is_wide, layouts.products_of(graph)))
        )
        verdicts: dict[str, str | None] = {}
        refused = Support(graph, verdicts, constant_nodes(graph, weights)).refused
        self._folded = Folded(module, weights, refused)
        resident = weights | update_in_place(graph)
        # The host reads indices, so integers stay with it.
        kept = {node: settings.trust_versions for node in resident if has_floats(node)}
        kept |= {node: True for node in self._folded.nodes if has_floats(node)}
        advance()
        support = Support(graph, verdicts)
        advance()
        self._split = partition(module, support, kept, settings.options)
        advance()
        self._module, self._settings = module, settings
        self._unsent: list[tuple[int, Any]] = []
        self._updated: list[int] = []
        for position, node in enumerate(graph.find_nodes(op="placeholder")):
            calls = [user for user in node.users if user.op == "call_module"]
            parts = [(module.get_submodule(call.target), call.args.index(node)) for call in calls]
            parts = [(part, place) for part, place in parts if isinstance(part, Subgraph)]
            self._unsent += [(position, node.meta.get(FORMAT))] * (node in kept and bool(parts))
            self._updated += [position] * any(place in part.updated for part, place in parts)
        self._tell(wide)

    def _tell(self, wide_multiplications: int) -> None:
        if self._split.in_torch:
            text = "\n".join(["these calls stay in torch:", *reports.listed(self._split.in_torch)])
            if self._settings.strict:
                raise NpuError(text)
            warnings.warn(f"npuc: {text}", reports.FallbackWarning, stacklevel=1)
        if wide_multiplications >= WORTH_A_NOTE:
            warnings.warn(
                "npuc: products in f32 or f16 take 4 to 12 times as long as in bf16; give "
                'options={"products": "bf16"}, or convert the model with .to(torch.bfloat16)',
                HintWarning,
                stacklevel=1,
            )

    def __call__(self, *args: Any) -> Any:
        reports.record_run(self._split)
        trusts = self._settings.trust_versions
        args = (*args, *self._folded(args, trusts))
        if self._unsent:
            WEIGHTS.reserve([(args[position], format_) for position, format_ in self._unsent])
            self._unsent = []
        with WEIGHTS.updating([args[position] for position in self._updated], trusts):
            return self._module(*args)
