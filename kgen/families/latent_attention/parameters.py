"""What one step of latent attention computes."""

from dataclasses import dataclass
from functools import cached_property

from kgen.kit import fields
from kgen.kit.dtypes import DType, Storage
from kgen.kit.errors import KgenError
from kgen.kit.family import next_power_of_two
from kgen.kit.signature import Argument, Scalar, Signature, Tensor


def _index(axes: str, along: str) -> Tensor:
    return Tensor(axes, Storage.INT32, role="index", indexes=along)


@dataclass(frozen=True, kw_only=True)
class LatentParameters:
    heads: int = fields.integer("Of the queries.", 1, 256)
    kv_rank: int = fields.power_of_two("Elements in a token's latent.", 16, 512, 512)
    nope_dim: int = fields.integer("Of a query and a key, which do not turn.", 1, 256, 128)
    rope_dim: int = fields.power_of_two("Those that do. All heads share a key's.", 16, 128, 64)
    value_dim: int = fields.integer("Elements in a value.", 1, 256, 128)
    dtype: DType = fields.dtype("Of all but the tables and the indices.", DType.BFLOAT16)
    page_size: int = fields.integer("Tokens in a page; 0 for a contiguous cache.", 0, 4096, 0)
    rope: str = fields.choice(
        "Which elements turn together: neighbours, or i and i + rope_dim / 2.",
        "pairs",
        "halves",
        affects_speed=False,
    )
    eps: float = fields.real("Of the latent's norm.", 0, 1, 1e-6, affects_speed=False)
    query_scales: bool = fields.flag(
        "Scale each query by a number for its position.", affects_speed=False
    )
    lora_rank: int = fields.integer(
        "Of a live LoRA on kv_up; 0 for none.", 0, 256, 0, affects_speed=False
    )
    lora_dtype: DType = fields.dtype(
        "Of its A and B.", fields.same_as("dtype"), affects_speed=False
    )
    early_loads: bool = fields.flag(
        "Read kv_up, any LoRA and the indices before the kernels ahead have ended.",
        affects_speed=False,
    )

    def __post_init__(self) -> None:
        if self.page_size % 16:
            raise KgenError(f"page_size: needs a multiple of 16, got {self.page_size}")
        if self.lora_dtype != self.dtype and not self.lora_rank:
            raise KgenError("lora_dtype: needs a lora_rank")

    @property
    def block_heads(self) -> int:
        """Those in one program, whose registers hold no more."""
        return min(max(next_power_of_two(self.heads), 16), 32 if self.dtype.itemsize == 2 else 16)

    @property
    def indices(self) -> dict[str, Tensor]:
        if self.page_size:
            lengths = _index("batch", "PAGE_SIZE")
            return {"page_table": _index("batch entries", "pages"), "lengths": lengths}
        return dict.fromkeys(("starts", "lengths"), _index("batch", "capacity"))

    @cached_property
    def signature(self) -> Signature:
        sizes = {
            "RANK": self.kv_rank,
            "ROPE_DIM": self.rope_dim,
            "PAIRS": self.rope_dim // 2,
            "Q_WIDTH": self.heads * (self.nope_dim + self.rope_dim),
            "KV_WIDTH": self.kv_rank + self.rope_dim,
            "UP_ROWS": self.heads * (self.nope_dim + self.value_dim),
            "OUT_WIDTH": self.heads * self.value_dim,
        }
        sizes |= {"PAGE_SIZE": self.page_size} if self.page_size else {}
        sizes |= {"LORA_RANK": self.lora_rank} if self.lora_rank else {}
        lora: dict[str, Argument] = {
            "A": Tensor("LORA_RANK RANK", self.lora_dtype),
            "B": Tensor("UP_ROWS LORA_RANK", self.lora_dtype),
            "lora_scale": Scalar(float, example=0.5),
        }
        slots = "pages PAGE_SIZE" if self.page_size else "batch capacity"
        return Signature(
            doc="Add each row's new token to the cache, and return its heads' outputs.",
            arguments={
                "q": Tensor("batch Q_WIDTH", self.dtype, strided=True),
                "kv": Tensor("batch KV_WIDTH", self.dtype, strided=True),
                "latent_cache": Tensor(f"{slots} RANK", self.dtype, role="state"),
                "rope_cache": Tensor(f"{slots} ROPE_DIM", self.dtype, role="state"),
                **self.indices,
                "positions": _index("batch", "table"),
                **dict.fromkeys(("cos", "sin"), Tensor("table PAIRS", DType.FLOAT32)),
                **({"query_scales": Tensor("table", DType.FLOAT32)} if self.query_scales else {}),
                "norm_weight": Tensor("RANK", self.dtype),
                "kv_up": Tensor("UP_ROWS RANK", self.dtype),
                "sm_scale": Scalar(float, example=0.07),
                **(lora if self.lora_rank else {}),
            },
            results={"out": Tensor("batch OUT_WIDTH", self.dtype)},
            sizes=sizes,
            launcher="_attend",
        )
