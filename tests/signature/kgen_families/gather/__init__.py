"""A family that uses what no built-in one does yet.

It has packed and FP8 tensors, indices, state, an alias, gradients for a dict of weights, buckets
over two axes, and a library of device functions.
"""

from dataclasses import dataclass

from kgen.kit import fields
from kgen.kit.buckets import Bucket
from kgen.kit.dtypes import DType, Storage
from kgen.kit.family import Family, Stage, num_warps_field
from kgen.kit.signature import Gradients, Group, Prepared, Scalar, Signature, Tensor


@dataclass(frozen=True, kw_only=True)
class Parameters:
    width: int = fields.power_of_two("Values in a row.", 8, 256)


@dataclass(frozen=True)
class Tile:
    block_tokens: int = fields.power_of_two("Tokens in a program.", 1, 8)
    num_warps: int = num_warps_field()


class TokenStage(Stage):
    name = "gather"
    tile_type = Tile
    axes = ("batch", "tokens")
    buckets = Bucket.grid({2: 1, None: 8}, {4: 4, None: 64})

    def heuristic(self, target, bucket):
        return Tile(1 if bucket.limit[1] else 4, 1 if bucket.limit[0] else 2)

    def candidates(self, target, bucket):
        return [Tile(8, 4)]


class Gather(Family):
    name = "gather"
    summary = "Rows of an int4 table, added to a residual"
    parameters_type = Parameters
    tile_types = (Tile,)
    template = "gather.py.jinja"
    libraries = ("nibbles.py",)

    def signatures(self, parameters):
        sizes, rows = {"WIDTH": parameters.width}, Tensor("... WIDTH", DType.FLOAT32)
        shapes = dict.fromkeys(("scale", "shift"), (parameters.width,))
        run = Signature(
            arguments={
                "table": Tensor("entries WIDTH", Storage.PACKED_INT4),
                "scales": Tensor("entries", Storage.FLOAT8_E4M3),
                "ids": Tensor("batch tokens", Storage.INT32, role="index", indexes="entries"),
                "residual": Tensor("batch tokens WIDTH", DType.FLOAT32),
                "seen": Tensor("batch+1", DType.FLOAT32, role="state"),
            },
            results={"out": Tensor("batch tokens WIDTH", DType.FLOAT32, may_alias=("residual",))},
            sizes=sizes,
            takes_out=True,
        )
        pack = Signature(
            name="pack",
            arguments={"weights": Group("WEIGHT_SHAPES", shapes, (DType.FLOAT32,))},
            results={"buffer": Tensor("2 WIDTH", DType.FLOAT32)},
            sizes=sizes,
            launcher="_stack",
            wrapper="Packed",
        )
        square = Signature(
            name="square",
            arguments={"x": rows, "weights": Prepared(pack), "factor": Scalar(float, example=0.5)},
            results={"y": rows},
            sizes=sizes,
            launcher="_launch_square",
            gradients=Gradients(of=("x", "weights"), saves=("x", "weights"), keeps=("squares",)),
        )
        return [run, square, pack]

    def stages(self, parameters):
        return [TokenStage()]

    def name_parts(self, parameters):
        return {"width": f"w{parameters.width}"}

    def harness(self, parameters):
        from .harness import GatherHarness

        return GatherHarness(parameters, self.signatures(parameters))


FAMILIES = (Gather(),)
