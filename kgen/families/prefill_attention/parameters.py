"""What the attention of packed new tokens computes."""

from dataclasses import dataclass
from functools import cached_property

from kgen.kit import fields
from kgen.kit.dtypes import DType, Storage
from kgen.kit.errors import KgenError
from kgen.kit.family import next_power_of_two
from kgen.kit.signature import Scalar, Signature, Tensor


@dataclass(frozen=True, kw_only=True)
class PrefillParameters:
    heads: int = fields.integer("Of the queries.", 1, 256)
    kv_heads: int = fields.integer("Of the keys and values.", 1, 256, fields.same_as("heads"))
    head_dim: int = fields.integer("Elements in a head.", 2, 512)
    dtype: DType = fields.dtype("Of the queries and the cache.", DType.BFLOAT16)
    page_size: int = fields.power_of_two("Tokens in a page.", 16, 4096, 128)
    sinks: bool = fields.flag(
        "Take a logit for each head, which joins its softmax and has no value.",
        affects_speed=False,
        quiet=True,
    )

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise KgenError(f"heads: needs a multiple of kv_heads, got {self.heads}")

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.kv_heads

    @property
    def padded_dim(self) -> int:
        return max(next_power_of_two(self.head_dim), 16)

    @property
    def value_block(self) -> int:
        """The columns of a head's output in one program, whose registers hold no more."""
        return min(self.padded_dim, 256)

    @cached_property
    def signature(self) -> Signature:
        def index(axes: str, along: str) -> Tensor:
            return Tensor(axes, Storage.INT32, role="index", indexes=along)

        heads = Tensor("tokens HEADS HEAD_DIM", self.dtype)
        cache = Tensor("pages PAGE_SIZE KV_HEADS HEAD_DIM", self.dtype)
        sizes = {"HEADS": self.heads, "KV_HEADS": self.kv_heads, "HEAD_DIM": self.head_dim}
        return Signature(
            doc="Return each head's output.",
            arguments={
                "q": heads,
                "k_cache": cache,
                "v_cache": cache,
                "page_table": index("batch entries", "pages"),
                "lengths": index("batch", "PAGE_SIZE"),
                "starts": index("batch+1", "tokens"),
                **({"sinks": Tensor("HEADS", self.dtype)} if self.sinks else {}),
                "sm_scale": Scalar(float, example=round(self.head_dim**-0.5, 3)),
                "window": Scalar(int, 0),
                "soft_cap": Scalar(float, 0.0),
            },
            results={"out": heads},
            sizes=sizes | {"PAGE_SIZE": self.page_size},
            launcher="_attend",
        )
