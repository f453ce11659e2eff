"""TriMul's entry points."""

from kgen.families.trimul.layout import Layout
from kgen.families.trimul.parameters import TriMulParameters
from kgen.kit.pairs import backward, packing
from kgen.kit.signature import Prepared, Scalar, Signature, Tensor


def signatures(p: TriMulParameters) -> tuple[Signature, ...]:
    pack = packing.pack_signature(p, Layout(p).packed[1])
    run = Signature(
        doc="Return y. `low_memory` works in chunks, to hold at most 1.5 tensors of a's size.",
        arguments={
            "x": Tensor("... n n DIM", p.dtype, strided=True),
            "mask": packing.mask(p, "... n n"),
            "weights": Prepared(by=pack),
            "low_memory": Scalar(bool, default=False),
            "add": Scalar(bool, default=False, since=2),
        },
        results={"y": Tensor("... n n DIM", p.dtype)},
        sizes={"DIM": p.dim},
        launcher="_update",
        launcher_allocates=True,  # late, so that y can have the memory of a and b
        gradients=backward.gradients(p, keeps=("sides", "t")),
    )
    in_place = Signature(
        name="run_in_place",
        doc="Write y over x, or add it to x. It works in chunks, and never holds a whole y.",
        arguments={
            "x": Tensor("... n n DIM", p.dtype, role="written", strided=True),
            "mask": run.arguments["mask"],
            "weights": run.arguments["weights"],
            "add": Scalar(bool, default=False),
        },
        sizes=run.sizes,
        launcher="_update_in_place",
        since=2,
    )
    return run, in_place, pack
