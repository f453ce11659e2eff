"""What one step of attention over a cache computes."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations
from typing import Any

from kgen.families.rope.parameters import ROPE_HELP, RopeParameters
from kgen.kit import fields
from kgen.kit.dtypes import DType, Storage
from kgen.kit.errors import KgenError
from kgen.kit.signature import Argument, Scalar, Signature, Tensor

MOST_TOKENS = 16  # new ones in a row, with `drafts`


def _index(axes: str, along: str) -> Tensor:
    return Tensor(axes, Storage.INT32, role="index", indexes=along)


def _option(text: str) -> Any:
    return fields.flag(text, affects_speed=False, quiet=True)


@dataclass(frozen=True, kw_only=True)
class AttentionParameters(RopeParameters):
    rope: str = fields.choice(ROPE_HELP, "none", "halves", "pairs", affects_speed=False)
    page_size: int = fields.integer("Tokens in a page; 0 for a contiguous cache.", 0, 4096, 0)
    page_table: bool = fields.flag(
        "Take a table with a row of pages for each sequence, in place of their packed lists.",
        quiet=True,
    )
    append: bool = fields.flag(
        "Take the new token's key and value beside its query, and write them to the cache.",
        affects_speed=False,
    )
    query_scales: bool = fields.flag(
        "Scale each query by a number for its position.", affects_speed=False
    )
    output_gate: bool = fields.flag(
        "Take a gate after each head's query, and multiply that head's output by its sigmoid.",
        affects_speed=False,
        quiet=True,
    )
    gates_last: bool = _option("Those gates come after the values instead.")
    k_eq_v: bool = _option("The new value is the new key before its norm, so qkv has only that.")
    v_norm: bool = _option("Give the new value an RMSNorm without a weight.")
    sinks: bool = _option("Take a logit for each head, which joins its softmax and has no value.")
    drafts: bool = fields.flag("Take a few new tokens for each row, to check drafts.", quiet=True)
    early_loads: bool = fields.flag(
        "Read the cache and its indices before the kernels ahead have ended.", affects_speed=False
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.heads % self.kv_heads or self.group > 128:
            raise KgenError(f"heads: needs 1 to 128 for each of kv_heads, got {self.heads} in all")
        needs = {"gates_last": "output_gate", "k_eq_v": "append", "v_norm": "append"}
        for name, needed in needs.items():
            if getattr(self, name) and not getattr(self, needed):
                raise KgenError(f"{name}: needs {needed}")
        if self.drafts and not (self.append and self.page_table):
            raise KgenError("drafts: needs append and page_table")
        if self.v_norm and self.qk_norm != "head":
            raise KgenError("v_norm: needs qk_norm = head, whose eps it takes")
        if self.page_table and (self.page_size % 16 or not self.paged):
            raise KgenError("page_table: needs a page_size that is a multiple of 16")
        if self.output_gate and not self.append:
            raise KgenError("output_gate: needs append, since the gates come in qkv")
        if not self.rotates and (self.query_scales or self.rotary_dim != self.head_dim):
            raise KgenError("rope: rotary_dim and query_scales need halves or pairs")

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.kv_heads

    @property
    def interleaves_gates(self) -> bool:
        return self.output_gate and not self.gates_last

    @property
    def norm_weights(self) -> dict[str, Tensor]:
        weights = super().norm_weights.items()
        return {name: each for name, each in weights if self.append or name.startswith("q")}

    @property
    def query_width(self) -> int:
        """The columns of qkv before its keys."""
        return self.heads * self.head_dim * (1 + self.interleaves_gates)

    @property
    def width(self) -> int:
        """Of qkv."""
        heads = self.heads * (1 + self.output_gate) + self.kv_heads * (2 - self.k_eq_v)
        return heads * self.head_dim

    @property
    def paged(self) -> bool:
        return self.page_size > 0

    @property
    def _each(self) -> str:
        """The axes that count the new tokens."""
        return "tokens batch" if self.drafts else "batch"

    @property
    def indices(self) -> dict[str, Tensor]:
        """What says where a row's tokens lie."""
        if not self.paged:
            return dict.fromkeys(("starts", "lengths"), _index("batch", "capacity"))
        if self.page_table:
            lengths = _index("batch", "PAGE_SIZE")
            return {"page_table": _index("batch entries", "pages"), "lengths": lengths}
        last = {"kv_last_page_len": _index("batch", "PAGE_SIZE")} if self.page_size > 1 else {}
        pages = {
            "kv_indptr": _index("batch+1", "entries"),
            "kv_indices": _index("entries", "pages"),
        }
        return pages | last

    @property
    def rotary_tables(self) -> dict[str, Tensor]:
        table = Tensor("table PAIRS", DType.FLOAT32)
        rotary_tables = {"positions": _index(self._each, "table"), "cos": table, "sin": table}
        if self.query_scales:
            rotary_tables["query_scales"] = Tensor("table", DType.FLOAT32)
        return rotary_tables if self.rotates else {}

    @cached_property
    def signature(self) -> Signature:
        sizes, heads = self.sizes, Tensor(f"{self._each} HEADS HEAD_DIM", self.dtype)
        arguments: dict[str, Argument] = {"q": heads}
        if self.append:
            sizes["WIDTH"] = self.width
            arguments = {"qkv": Tensor(f"{self._each} WIDTH", self.dtype)}
        axes = "batch KV_HEADS capacity HEAD_DIM"
        if self.paged:
            sizes["PAGE_SIZE"], axes = self.page_size, "pages PAGE_SIZE KV_HEADS HEAD_DIM"
        cache = Tensor(axes, self.dtype, role="state" if self.append else "read", strided=True)
        arguments |= {"k_cache": cache, "v_cache": cache}
        if self.page_table:  # transformers keeps the pages of both in one tensor, in turns
            for name, other in permutations(("k_cache", "v_cache")):
                arguments[name] = replace(cache, may_overlap=(other,))
        arguments |= self.indices | self.rotary_tables | self.norm_weights
        arguments |= {"sinks": Tensor("HEADS", self.dtype)} if self.sinks else {}
        arguments["sm_scale"] = Scalar(float, example=round(self.head_dim**-0.5, 3))
        arguments |= {"window": Scalar(int, 0), "soft_cap": Scalar(float, 0.0)}
        return Signature(
            doc="Return each head's output, and the base-2 logsumexp of its logits.",
            arguments=arguments,
            results={"out": heads, "lse": Tensor(f"{self._each} HEADS", DType.FLOAT32)},
            sizes=sizes,
            launcher="_attend",
        )
