"""The entries of `torch.compile`'s `options`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from npuc.dialect.dtypes import DType, bf16
from npuc.dialect.errors import NpuError
from npuc.dialect.formats import weight_format
from npuc.runtime.options import validate


@dataclass(frozen=True)
class Settings:
    strict: bool
    trust_versions: bool
    narrows_products: bool
    weights: DType | None  # A block format.
    options: Mapping[str, Any]  # Those of a kernel.

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        rest = dict(given)
        strict, trust_versions = rest.pop("strict", False), rest.pop("trust_versions", False)
        products, weights = rest.pop("products", None), rest.pop("weights", None)
        if products not in (None, "bf16", bf16):
            raise NpuError(f'the option products is "bf16" or None, not {products!r}')
        format_ = None if weights is None else weight_format(weights)
        validate(rest)
        narrows = products is not None or format_ == bf16
        return cls(strict, trust_versions, narrows, None if format_ == bf16 else format_, rest)
