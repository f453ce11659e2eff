"""What a gated short convolution computes."""

from dataclasses import dataclass

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.recurrent.signatures import Recurrent


@dataclass(frozen=True, kw_only=True)
class ShortConvParameters(Recurrent):
    channels: int = fields.integer("Of the convolution, and of each of its gates.", 1, 2**16)
    taps: int = fields.integer("Tokens that it sees.", 2, 8, 3)
    dtype: DType = fields.dtype("Of every tensor but the indices.", DType.BFLOAT16)
    early_loads: bool = fields.flag(
        "A step reads all but x before the kernels ahead have ended.", affects_speed=False
    )

    @property
    def chunk(self) -> int:
        return 32

    @property
    def sizes(self) -> dict[str, int]:
        n = self.channels
        return {"TAPS": self.taps, "CHANNELS": n, "WIDTH": 3 * n, "OUT_WIDTH": n}
