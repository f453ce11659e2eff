"""A family with two entry points, a run-time integer and gradients."""

from dataclasses import dataclass

from kgen.kit import fields
from kgen.kit.dtypes import DType
from kgen.kit.family import Family, OneTile, num_warps_field
from kgen.kit.signature import Gradients, Scalar, Signature, Tensor


@dataclass(frozen=True, kw_only=True)
class Parameters:
    width: int = fields.integer("Elements in a row.", 8, 16_384)
    dtype: DType = fields.dtype("Of the input and the output.", DType.BFLOAT16)


@dataclass(frozen=True)
class Tile:
    num_warps: int = num_warps_field()


class PrefixSoftmax(Family):
    name = "prefix_softmax"
    summary = "A softmax over the first elements of each row"
    parameters_type = Parameters
    tile_types = (Tile,)
    template = "prefix_softmax.py.jinja"

    def signatures(self, parameters):
        rows, sizes = Tensor("... WIDTH", parameters.dtype), {"WIDTH": parameters.width}
        run = Signature(
            arguments={"x": rows, "length": Scalar(int, example=7)},
            results={"out": rows},
            sizes=sizes,
            launcher="_softmax",
            gradients=Gradients(of=("x",), saves=("x",)),
        )
        largest = Signature(
            name="largest",
            arguments={"x": rows},
            results={"out": Tensor("...", parameters.dtype)},
            sizes=sizes,
            launcher="_find_largest",
        )
        return [run, largest]

    def stages(self, parameters):
        others = [Tile(num_warps) for num_warps in (1, 2, 8, 16)]
        return [OneTile("rows", Tile(num_warps=4), others, timed_at=(64, 4096))]

    def name_parts(self, parameters):
        return {"width": f"w{parameters.width}", "dtype": parameters.dtype.short}

    def harness(self, parameters):
        from .harness import PrefixSoftmaxHarness

        return PrefixSoftmaxHarness(parameters, self.signatures(parameters))


FAMILIES = (PrefixSoftmax(),)
