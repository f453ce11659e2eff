"""sampling: the next token, greedy or drawn with a temperature, top-k, top-p and min-p."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.dtypes import DType, Storage
from kgen.kit.family import Family, Stage, next_power_of_two, num_warps_field, pdl_field
from kgen.kit.signature import Scalar, Signature, Tensor
from kgen.kit.targets import Target

if TYPE_CHECKING:
    from kgen.kit.harness import Harness

_FEW_ROWS = 16
_MOST_CHUNKS = 256  # each program reads a number from every other
# Each of four bits. As a float32, a value of that dtype has zeros after them.
_DIGITS = {DType.BFLOAT16: 4, DType.FLOAT16: 5, DType.FLOAT32: 8}
_ROWS = Tensor("... VOCAB", DType.FLOAT32)
_FILTERS = {
    "temperature": Scalar(float, 1.0),
    "top_k": Scalar(int, 0),
    "top_p": Scalar(float, 1.0),
    "min_p": Scalar(float, 0.0),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParameters:
    vocab_size: int = fields.integer("Logits in a row.", 1, 2**20)
    dtype: DType = fields.dtype("Of the logits. float32 is taken too.", DType.BFLOAT16)
    drafts: bool = fields.flag(
        "Add what speculative decoding needs to accept drafts.", affects_speed=False, quiet=True
    )

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return tuple(dict.fromkeys((self.dtype, DType.FLOAT32)))


@dataclass(frozen=True)
class Tile:
    block: int = fields.power_of_two("Logits in a program.", 16, 8192)
    num_warps: int = num_warps_field()
    pdl: bool = pdl_field()


class SamplingStage(Stage[Tile]):
    name = "sampling"
    tile_type = Tile
    buckets = (Bucket(_FEW_ROWS, (1, 2)), Bucket(None, (128,)))

    def __init__(self, parameters: SamplingParameters) -> None:
        self._vocabulary = parameters.vocab_size

    def heuristic(self, target: Target, bucket: Bucket) -> Tile:
        padded = next_power_of_two(self._vocabulary)
        most = 1024 if bucket.limit else 2048
        return Tile(max(min(padded // 2, most), padded // _MOST_CHUNKS, 16), 4, target.pdl)

    def candidates(self, target: Target, bucket: Bucket) -> list[Tile]:
        blocks = (512, 1024, 2048) if bucket.limit else (1024, 2048, 4096)
        return [Tile(block, warps, target.pdl) for block in blocks for warps in (2, 4, 8)]

    def why_invalid(self, tile: Tile, target: Target) -> str | None:
        if self._vocabulary > _MOST_CHUNKS * tile.block:
            return f"block must be at least a {_MOST_CHUNKS}th of vocab_size"
        return super().why_invalid(tile, target)


class Sampling(Family[SamplingParameters]):
    name = "sampling"
    summary = "The next token: greedy, or drawn with a temperature, top-k, top-p and min-p"
    parameters_type = SamplingParameters
    tile_types = (Tile,)
    template = "sampling/main.py.jinja"
    kernel_templates = tuple(f"sampling/{n}.py.jinja" for n in ("search", "filters", "kernels"))

    def stages(self, parameters: SamplingParameters) -> Sequence[Stage[Any]]:
        return [SamplingStage(parameters)]

    def signatures(self, parameters: SamplingParameters) -> Sequence[Signature]:
        logits = Tensor("... VOCAB", parameters.dtypes, strided=True)
        shared: dict[str, Any] = {
            "results": {"out": Tensor("...", Storage.INT64)},
            "sizes": {"VOCAB": parameters.vocab_size},
        }
        draw = Signature(
            doc="Return a token for each row, drawn from what the filters keep of it.",
            arguments={"logits": logits, "noise": _ROWS, **_FILTERS},
            launcher="_draw",
            **shared,
        )
        greedy = Signature(
            name="greedy",
            doc="Return each row's likeliest token: the first of several, or any NaN, like argmax.",
            arguments={"logits": logits},
            launcher="_take_best",
            **shared,
        )
        return [draw, greedy, *(_for_drafts(logits, shared) if parameters.drafts else ())]

    def harness(self, parameters: SamplingParameters) -> "Harness":
        from kgen.families.sampling.drafts import DraftsHarness
        from kgen.families.sampling.harness import SamplingHarness

        kind = DraftsHarness if parameters.drafts else SamplingHarness
        return kind(parameters, self.signatures(parameters))

    def name_parts(self, parameters: SamplingParameters) -> Mapping[str, str]:
        return {"vocab_size": f"v{parameters.vocab_size}", "dtype": parameters.dtype.short}

    def template_variables(
        self, parameters: SamplingParameters, tiles: Mapping[str, Sequence[Any]]
    ) -> Mapping[str, Any]:
        digits = (f"torch.{dtype}: {_DIGITS[dtype]}" for dtype in parameters.dtypes)
        return {
            "few_rows": _FEW_ROWS,
            "digits": ", ".join(digits),
            "dtypes": " or ".join(parameters.dtypes),
        }


def _for_drafts(logits: Tensor, shared: Mapping[str, Any]) -> Sequence[Signature]:
    probabilities = Signature(
        name="probabilities",
        doc="Return the distribution from which `run` draws, or NaN for a row that gives -1.",
        arguments={"logits": logits, **_FILTERS},
        results={"out": _ROWS},
        sizes=shared["sizes"],
        launcher="_distribute",
    )
    resample = Signature(
        name="resample",
        doc="Return each row's draft if it is accepted, or else another token.",
        arguments={
            "p": _ROWS,
            "q": _ROWS,
            "drafts": Tensor("...", Storage.INT64, role="index", indexes="VOCAB"),
            "uniform": Tensor("...", DType.FLOAT32),
            "noise": _ROWS,
        },
        launcher="_reject",
        **shared,
    )
    accepted = Signature(
        name="accepted",
        doc="Return for each row how many of its first drafts equal the choices.",
        arguments={
            "drafts": Tensor("length rows", Storage.INT64),
            "choices": Tensor("length+1 rows", Storage.INT64),
        },
        results={"out": Tensor("rows", Storage.INT64)},
        launcher="_count",
    )
    return [probabilities, resample, accepted]


FAMILIES = (Sampling(),)
