"""Triangle attention's entry points."""

from kgen.families.triangle_attention.parameters import TriangleAttentionParameters
from kgen.kit.dtypes import DType, Storage
from kgen.kit.pairs import backward, packing
from kgen.kit.signature import Prepared, Scalar, Signature, Tensor


def signatures(p: TriangleAttentionParameters) -> tuple[Signature, ...]:
    pack = packing.pack_signature(p, p.packed[1])
    run = Signature(
        doc="Return y. `low_memory` holds q, k and v for only an eighth of the rows at a time.",
        arguments={
            "x": Tensor("... n n DIM", p.dtype, strided=True),
            "mask": packing.mask(p, "... n n"),
            "weights": Prepared(by=pack),
            "low_memory": Scalar(bool, default=False),
            "add": Scalar(bool, default=False),
        },
        results={"y": Tensor("... n n DIM", p.dtype)},
        sizes={"DIM": p.dim},
        launcher="_update",
        gradients=backward.gradients(p),
    )
    keys = Tensor("... rows HEADS keys HEAD_DIM", p.compute_dtype, strided=True)
    bias_dtypes = tuple(dict.fromkeys((p.compute_dtype, DType.FLOAT32)))
    attend = Signature(
        name="attend",
        doc="softmax(scale * q @ k.mT + bias) @ v over the keys whose mask is not zero.",
        arguments={
            "q": Tensor("... rows HEADS queries HEAD_DIM", p.compute_dtype, strided=True),
            "k": keys,
            "v": keys,
            "bias": Tensor("... 1 HEADS queries keys", bias_dtypes, strided=True),
            "mask": Tensor(
                "... rows 1 1 keys", Storage.BOOL, others="real", optional=True, omittable=True
            ),
            "scale": Scalar(float, example=0.25, omittable=True),
        },
        results={"out": Tensor("... rows HEADS queries HEAD_DIM", p.compute_dtype)},
        sizes={"HEADS": p.heads, "HEAD_DIM": p.head_dim},
        launcher="_attend_heads",
    )
    return run, attend, pack
