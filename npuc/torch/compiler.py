"""The backend of `torch.compile`, which torch finds by the name "npuc"."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from npuc.dialect.errors import NpuError
from npuc.torch.graphs import CompiledGraph
from npuc.torch.operators import MEANINGS
from npuc.torch.settings import Settings


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles a graph for inference. `options` holds those of `npu.options`, and these:

    - `strict`: fail, instead of leaving a call in torch.
    - `products`: "bf16" rounds the f32 and f16 operands of products to bf16, as autocast does.
      Without it, a model with large products of those types gets one `npu.HintWarning`.
    - `weights`: a format for the weights of linear layers, such as "q8_0". "bf16" is the same as
      `products`.
    - `trust_versions`: rely on torch's version counters to notice a changed weight. Tensors made in
      inference mode have no counter, and are still summed at each call.
    """
    if mode not in (None, "default"):
        raise NpuError(f"the backend npuc has no mode {mode!r}; it takes options")
    settings = Settings.of(options or {})
    weights = {position for position, value in enumerate(example_inputs) if _is_weight(value)}

    def compile_aten(aten_module: GraphModule, _: Sequence[Any]) -> Any:
        arguments = aten_module.graph.find_nodes(op="placeholder")
        resident = {n for n in arguments if getattr(n.meta.get("desc"), "idx", None) in weights}
        return make_boxed_func(CompiledGraph(aten_module, resident, settings))

    outputs = module.graph.output_node().args[0]
    examples = [getattr(node, "meta", {}).get("example_value") for node in outputs]
    tracked = [n for n, value in enumerate(examples) if getattr(value, "requires_grad", False)]
    with torch.no_grad():
        compiler = aot_autograd(
            fw_compiler=compile_aten,
            decompositions=_decompositions(),
            keep_inference_input_mutations=True,
        )
        compiled: Callable[..., Any] = compiler(module, example_inputs)

    def call(*args: Any) -> Any:
        with torch.no_grad():
            results = list(compiled(*args))
        for position in tracked:
            anchor = torch.empty(0, requires_grad=True)
            results[position] = _Inference.apply(anchor, [results[position]])
        return results

    return call if torch.is_grad_enabled() else compiled


class _Inference(torch.autograd.Function):  # type: ignore[misc]
    """Marks a result that would have a gradient in eager torch, and fails if that is asked for.

    The result comes in a list, so that torch takes it for a new tensor and not for a view.
    """

    @staticmethod
    def forward(context: Any, anchor: Any, held: list[Any]) -> Any:
        return held[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        raise NpuError("the backend npuc is for inference, and computes no gradients")


def _is_weight(value: object) -> bool:
    """Parameters, and what torch has marked as staying in place: a module's buffers."""
    return isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")


# torch's rewrites of these round their integers otherwise than its kernels do.
_KEPT_WHOLE = ("aten.linspace", "aten.logspace")


def _decompositions() -> dict[Any, Any]:
    """torch's rewrites into simpler operators, for those that have no meaning of their own here."""
    table = {**core_aten_decompositions(), **get_decompositions([torch.ops.aten.native_group_norm])}
    return {
        operator: rewrite
        for operator, rewrite in table.items()
        if str(operator) not in MEANINGS
        and str(operator).rpartition(".")[0] not in MEANINGS
        and not str(operator).startswith(_KEPT_WHOLE)
    }
