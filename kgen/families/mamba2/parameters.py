"""What a Mamba-2 mixer computes."""

from dataclasses import dataclass

from kgen.kit import fields
from kgen.kit.dtypes import DType, Storage
from kgen.kit.errors import KgenError
from kgen.kit.recurrent.signatures import Recurrent
from kgen.kit.signature import Argument, Scalar, Tensor


@dataclass(frozen=True, kw_only=True)
class MambaParameters(Recurrent):
    heads: int = fields.integer("Each has a state.", 1, 512)
    head_dim: int = fields.power_of_two("Channels of a head.", 16, 128, 64)
    state_size: int = fields.power_of_two("Elements of the state for each channel.", 16, 256, 128)
    groups: int = fields.integer("Of neighbouring heads that share B and C.", 1, 512, 1)
    norm_groups: int = fields.integer(
        "Of neighbouring heads that the gated norm spans.", 1, 512, fields.same_as("groups")
    )
    taps: int = fields.integer("Tokens that the convolution sees.", 2, 8, 4)
    conv_bias: bool = fields.flag("Take a bias for the convolution.", True, affects_speed=False)
    eps: float = fields.real("Of the gated norm.", 1e-30, 1, 1e-5, affects_speed=False)
    dtype: DType = fields.dtype("Of all but the state and the indices.", DType.BFLOAT16)
    early_loads: bool = fields.flag(
        "A step reads all but x before the kernels ahead have ended.", affects_speed=False
    )

    def __post_init__(self) -> None:
        for name in ("groups", "norm_groups"):
            if self.heads % (count := getattr(self, name)):
                raise KgenError(f"{name}: needs to divide heads ({self.heads}), got {count}")
        if self.norm_width > 2**15:
            raise KgenError("norm_groups: a group needs to have at most 32,768 channels")

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def norm_width(self) -> int:
        return self.inner // self.norm_groups

    @property
    def channels(self) -> int:
        """Of the convolution: all heads' values, and each group's B and C."""
        return self.inner + 2 * self.groups * self.state_size

    @property
    def chunk(self) -> int:
        """Without tensor cores, a longer one only adds arithmetic. B and C must fit on any GPU."""
        return 16 if self.dtype is DType.FLOAT32 else min(64, 8192 // self.state_size)

    @property
    def sizes(self) -> dict[str, int]:
        return {
            "HEADS": self.heads,
            "HEAD_DIM": self.head_dim,
            "STATE_SIZE": self.state_size,
            "TAPS": self.taps,
            "CHANNELS": self.channels,
            "WIDTH": self.inner + self.channels + self.heads,
            "OUT_WIDTH": self.inner,
        }

    @property
    def state(self) -> str:
        return "HEADS HEAD_DIM STATE_SIZE"

    @property
    def weights(self) -> dict[str, Tensor]:
        return {
            **({"conv_bias": Tensor("CHANNELS", self.dtype)} if self.conv_bias else {}),
            **dict.fromkeys(("A_log", "dt_bias", "D"), Tensor("HEADS", self.dtype)),
            "norm_weight": Tensor("OUT_WIDTH", self.dtype),
        }

    @property
    def prefill_options(self) -> dict[str, Argument]:
        mask = Tensor("tokens", Storage.BOOL, optional=True, omittable=True)
        return {"mask": mask, "dt_min": Scalar(float, 0.0), "dt_max": Scalar(float, 1e9)}
