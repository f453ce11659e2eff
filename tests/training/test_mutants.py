"""The faults of backward passes that users have met elsewhere. The verifier must find each."""

import pytest
from support import edit

from kgen.verify import mutation
from kgen.verify.job import Options, perform
from kgen.verify.report import Check
from kgen.verify.verifier import Verifier, plan

NORM = {"family": "rmsnorm", "hidden_size": 2048}
FUSED = NORM | {"family": "fused_add_rmsnorm", "residual": "return"}
ROPE = {"family": "rope", "heads": 6, "kv_heads": 3, "head_dim": 24, "qk_norm": "head"}  # masked
LOSS = {"family": "linear_cross_entropy", "hidden_size": 8, "vocab_size": 700, "reduction": "none"}
BY_TOKENS = LOSS | {"reduction": "mean", "chunks": "tokens"}
GEMM = {"family": "gemm", "n": 48, "k": 40, "epilogue": "silu_mul", "prologue": "rmsnorm"}
TRIMUL = {"family": "trimul", "dim": 32, "hidden_dim": 16, "dtype": "bf16", "gate": "output"}
ATTENTION = {"family": "triangle_attention", "dim": 32, "heads": 1, "head_dim": 16}
TRANSITION = {"family": "transition", "dim": 32, "hidden_dim": 16}
STORE = "            tl.store(grad_x_ptr + at, grad_x, mask)\n"

# Each is a file, its edit, and the check that finds it.
FAULTS = {
    "an overwritten incoming gradient": (
        NORM,
        (STORE, STORE + STORE.replace("grad_x_ptr", "grad_out_ptr")),
        "normal",
    ),
    "an overwritten saved tensor": (
        FUSED | {"rounding": "llama"},
        (STORE, STORE + STORE.replace("grad_x_ptr", "x_ptr")),
        "nothing saved or incoming is overwritten",
    ),
    "the sum's own gradient is lost": (FUSED, ("grad_x += ", "grad_x += 0 * "), "only from total"),
    "a residual that alone wants one": (
        FUSED,
        ("needs[0] or needs[1]", "needs[0]"),
        "only of residual",
    ),
    "a sum in 16 bits": (
        NORM,
        (
            "weight_sums += grad_out * normalized",
            "weight_sums += (grad_out * normalized).to(tl.bfloat16)",
        ),
        "normal",
    ),
    "only the last turn counts": (NORM, ("weight_sums += ", "weight_sums = "), "several turns"),
    "an unwritten gradient": (NORM, (STORE, STORE.replace("mask", "row < rows - 1")), "normal"),
    "ignored strides": (NORM, ("_dense(grad_out)", "grad_out"), "transposed incoming"),
    "a silent second derivative": (
        NORM,
        ("    _check_first_derivative()\n", ""),
        "a second derivative is refused",
    ),
    "one weight for all tokens": (LOSS, ("scales_ptr + token", "scales_ptr"), "normal"),
    "an ignored token has a gradient": (LOSS, ("IGNORE_INDEX, 0.0, tl", "-1, 0.0, tl"), "normal"),
    "overwritten logits": (
        LOSS,
        (
            "grad * scale, mask)\n",
            "grad * scale, mask)\n    tl.store(logits_ptr + at, grad, mask)\n",
        ),
        "nothing saved or incoming is overwritten",
    ),
    "a weight's gradient from the last tokens": (
        BY_TOKENS,
        ("afresh=is_first", "afresh=True"),
        "normal",
    ),
    "early sums that miss the incoming gradient": (
        BY_TOKENS,
        ("grad_loss / _divisor", "1 / _divisor"),
        "normal",
    ),
    "the slope of a sigmoid for that of SiLU": (
        GEMM,
        ("1 + x * (1 - cdf)", "1 - cdf"),
        "normal",
    ),
    "a weight's gradient from rows without their norm": (
        GEMM,
        ("multiplicand = _multiplicand(A, norm_weight)", "multiplicand = A.view(-1, K.value)"),
        "only of B",
    ),
    "the forward turn": (ROPE, ("partner, -partner", "-partner, partner"), "normal"),
    "b's gradient from t's untransposed": (TRIMUL, ("(grad_t.mT, a)", "(grad_t, a)"), "normal"),
    "padding in the sums over pair rows": (
        TRIMUL,
        ("sides[:, whole.n :].zero_()", "pass"),
        "normal",
    ),
    "a bias's gradient from one group of pair rows": (
        ATTENTION,
        ("return partial.sum(0)", "return partial[0]"),
        "normal",
    ),
    "the keys see the bias untransposed": (
        ATTENTION,
        ("tile.block_keys, transposed,", "tile.block_keys, bias,"),
        "normal",
    ),
    "a lost residual": (TRANSITION, ("grad_y if add else None", "None"), "add = True"),
    "only the last chunk counts": (
        TRANSITION,
        ("functools.reduce(torch.add, sums[key])", "sums[key][-1]"),
        "several chunks",
    ),
}


@pytest.mark.parametrize(("entry", "change", "name"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_found(entry, change, name, write_kernel, interpreter_worker):
    kernel = write_kernel(**entry, backward=True)
    job = next(plan(kernel, Options(only=f"gradients: {name}"), gpu=None))

    def outcomes():
        return [e for e in interpreter_worker.stream(perform, job) if isinstance(e, Check)]

    assert {check.status for check in outcomes()} == {"passed"}
    edit(kernel.path, *change)
    assert {check.status for check in outcomes()} == {"failed"}


def test_the_generator_breaks_backward_kernels_and_products(write_kernel):
    text = write_kernel(**NORM, backward=True).path.read_text()
    broken = {mutant.before for mutant in mutation.sample(text, 1000)}
    assert {"normalized * along", "_sum_rows(weight_sums, grad_weight)"} <= broken


@pytest.mark.slow
@pytest.mark.parametrize("entry", [FUSED, ROPE], ids=lambda entry: entry["family"])
def test_most_generated_mutants_fail(entry, write_kernel):
    kernel = write_kernel(**entry, backward=True)
    with Verifier(use_gpu=False) as verifier:
        report = verifier.verify(kernel, Options())
        mutants = mutation.sample(kernel.path.read_text(), 30, unexecuted=report.unexecuted)
        survivors = list(map(str, mutation.survivors(verifier, kernel, mutants)))
    assert report.passed and len(survivors) <= 3, survivors
