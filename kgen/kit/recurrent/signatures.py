"""A step and a prefill, over sequences that each have a slot of state."""

from functools import cached_property

from kgen.kit.dtypes import DType, Storage
from kgen.kit.signature import Argument, Signature, Tensor


class Recurrent:
    """A base of parameters. Their sizes include WIDTH, OUT_WIDTH, CHANNELS and TAPS."""

    dtype: DType

    @property
    def sizes(self) -> dict[str, int]:
        raise NotImplementedError

    @property
    def state(self) -> str:
        """The axes of what a sequence keeps beside its convolution's inputs, if there is any."""
        return ""

    @property
    def weights(self) -> dict[str, Tensor]:
        """Those after the convolution's."""
        return {}

    @property
    def prefill_options(self) -> dict[str, Argument]:
        return {}

    @cached_property
    def step(self) -> Signature:
        doc = "Advance each sequence by one token, and return that token's output."
        return self._signature("run", doc, "_step", "batch", "batch")

    @cached_property
    def prefill(self) -> Signature:
        doc = "Advance each sequence by its rows of x, and return their outputs."
        return self._signature("prefill", doc, "_in_chunks", "tokens", "sequences")

    def _signature(self, name: str, doc: str, launcher: str, rows: str, each: str) -> Signature:
        state = Tensor(f"slots copies {self.state}", DType.FLOAT32, role="state")
        span = Tensor("sequences", Storage.INT32, role="index", indexes="tokens")
        return Signature(
            name=name,
            doc=doc,
            arguments={
                "x": Tensor(f"{rows} WIDTH", self.dtype, strided=True),
                "conv_state": Tensor("slots ring CHANNELS", self.dtype, role="state"),
                **({"state": state} if self.state else {}),
                "slots": Tensor(each, Storage.INT32, role="index", indexes="slots"),
                "lengths": Tensor(each, Storage.INT32, role="index", indexes="ring"),
                **({"starts": span, "counts": span} if name == "prefill" else {}),
                "conv_weight": Tensor("CHANNELS TAPS", self.dtype),
                **self.weights,
                **(self.prefill_options if name == "prefill" else {}),
            },
            results={"y": Tensor(f"{rows} OUT_WIDTH", self.dtype)},
            sizes=self.sizes,
            launcher=launcher,
        )
