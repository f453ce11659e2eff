"""The mended interpreter against torch. On a GPU the same tests show that it matches one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from support import ROOT
from triton.tools.tensor_descriptor import TensorDescriptor

pytestmark = pytest.mark.kernels
interpreter_only = pytest.mark.skipif(torch.cuda.is_available(), reason="tests the interpreter")


@triton.jit
def _arithmetic(a_ptr, b_ptr, out_ptr, N: tl.constexpr):
    index = tl.arange(0, N)
    a, b = tl.load(a_ptr + index), tl.load(b_ptr + index)
    tl.store(out_ptr + index, a * b)
    tl.store(out_ptr + N + index, tl.where(a > b, a - b, a + 1.5))
    tl.store(out_ptr + 2 * N, tl.max(a))


def test_bfloat16_arithmetic(device):
    a, b = torch.randn(2, 256, device=device).bfloat16()
    out = a.new_empty(513)
    _arithmetic[(1,)](a, b, out, 256)
    assert torch.equal(out, torch.cat([a * b, torch.where(a > b, a - b, a + 1.5), a.max()[None]]))


@triton.jit
def _square_less_one(x_ptr):
    x = tl.load(x_ptr)
    tl.store(x_ptr, tl.fma(x, x, tl.full((), -1, x.dtype)))


@pytest.mark.parametrize(
    ("dtype", "step"), [(torch.float32, 2**-13), (torch.float16, 2**-6), (torch.bfloat16, 2**-5)]
)
def test_an_fma_rounds_once(dtype, step, device):
    x = torch.tensor([1 + step], dtype=dtype, device=device)
    _square_less_one[(1,)](x)
    assert x.item() == 2 * step + step**2


@triton.jit
def _scale(x_ptr, out_ptr, factor, N: tl.constexpr):
    index = tl.arange(0, N)
    tl.store(out_ptr + index, tl.load(x_ptr + index) * factor)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounds_to_nearest_even(dtype, device):
    x = torch.randn(1024, device=device)
    x[:7] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 3.4e38, -torch.inf, torch.nan, 0])
    out = torch.empty_like(x, dtype=dtype)
    _scale[(1,)](x, out, 1.0, 1024)
    torch.testing.assert_close(out, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="has no FP8"
)
def test_float8_rounds_to_nearest_even_and_saturates(device):
    x = torch.randn(1024, device=device) * 30
    x[:7] = torch.tensor([1 + 2**-4, 1 + 3 * 2**-4, 1.99, 3 * 2**-10, 500, torch.nan, 0])
    rounded, widened = torch.empty_like(x, dtype=torch.float8_e4m3fn), torch.empty_like(x)
    _scale[(1,)](x, rounded, 1.0, 1024)
    _scale[(1,)](rounded, widened, 1.0, 1024)
    expected = x.clamp(-448, 448).to(rounded.dtype).float()
    torch.testing.assert_close(widened, expected, rtol=0, atol=0, equal_nan=True)


def test_a_float_argument_is_float32(device):
    x = torch.randn(64, device=device).half()
    out = torch.empty(64, device=device)
    _scale[(1,)](x, out, 0.1, 64)
    assert torch.equal(out, x.float() * 0.1)


@triton.jit
def _copy_if_positive(x_ptr, out_ptr, condition):
    index = tl.arange(0, 4)
    tl.store(out_ptr + index, tl.load(x_ptr + index, (index < 3) & (condition > 0), other=0.0))


@pytest.mark.parametrize(("condition", "expected"), [(2.5, [1, 1, 1, 0]), (-3, [0, 0, 0, 0])])
def test_a_scalar_comparison_joins_a_mask(condition, expected, device):
    x, out = torch.ones(2, 4, device=device)
    _copy_if_positive[(1,)](x, out, condition)
    assert out.tolist() == expected


LIMIT = tl.constexpr(6)


@triton.jit
def _constant_first(out_ptr, start):
    index = tl.arange(0, 8)
    tl.store(out_ptr + index, LIMIT * index, index < LIMIT - start)


def test_a_constant_may_stand_before_a_tensor(device):
    out = torch.zeros(8, dtype=torch.int32, device=device)
    _constant_first[(1,)](out, 2)
    assert out.tolist() == [0, 6, 12, 18, 0, 0, 0, 0]


@triton.jit
def _dot(a_ptr, b_ptr, out_ptr, repeats, PRECISION: tl.constexpr):
    index = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)
    total = tl.zeros((32, 32), tl.float32)
    for _ in range(repeats):
        a, b = tl.load(a_ptr + index), tl.load(b_ptr + index)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    tl.store(out_ptr + index, total)


@pytest.mark.parametrize(
    ("dtype", "precision", "least", "most"),
    [
        (torch.bfloat16, None, 0, 1e-4),
        (torch.float16, None, 0, 1e-4),
        (torch.float32, "ieee", 0, 1e-4),
        (torch.float32, "tf32", 1e-3, 1e-1),
    ],
)
def test_dot_in_a_loop_has_the_gpus_precision(dtype, precision, least, most, device):
    a, b = torch.randn(2, 32, 32, device=device).to(dtype)
    out = torch.empty(32, 32, device=device)
    _dot[(1,)](a, b, out, 2, precision)
    assert least <= (out - 2 * a.double() @ b.double()).abs().max() <= most


@triton.jit
def _tanh(x_ptr):
    x = tl.load(x_ptr + tl.arange(0, 64))
    y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    tl.store(x_ptr + tl.arange(0, 64), y)


def test_known_inline_assembly(device):
    x = torch.randn(64, device=device)
    expected = x.tanh()
    _tanh[(1,)](x)
    torch.testing.assert_close(x, expected, rtol=1e-3, atol=1e-3)


@triton.jit
def _operators(a_ptr, b_ptr, out_ptr, number):
    row, column = tl.arange(0, 8)[:, None], tl.arange(0, 8)[None, :]
    a, b = tl.load(a_ptr + 7 + -row), tl.load(b_ptr + column)
    quotient = a / b if a.dtype.is_floating() else a // b
    results = (a + b, 3 - a + b, a * b * number, quotient, a % b, (a < b) & (b >= -2))
    for index in tl.static_range(6):
        tl.store(out_ptr + index * 64 + row * 8 + column, results[index].to(tl.float64))


@pytest.mark.parametrize(
    "dtypes", [(torch.int32,) * 2, (torch.int32, torch.int64), (torch.float32,) * 2], ids=str
)
def test_later_operations_on_the_same_types_are_right_too(dtypes, device):
    """The first have harmless values. Then they turn negative, and products wrap around."""
    for low, high in ((1, 5), (-9, 9), (-(2**20), 2**20)):
        a, b = ((torch.randint(low, high, (8,)) | 1).to(device, dtype) for dtype in dtypes)
        out = torch.empty(6, 8, 8, dtype=torch.float64, device=device)
        _operators[(1,)](a, b, out, high)
        a = a.flip(0)[:, None]
        quotient = a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc")
        results = (a + b, 3 - a + b, a * b * high, quotient, a.fmod(b), (a < b) & (b >= -2))
        expected = torch.stack([result.double() for result in results])
        torch.testing.assert_close(out, expected, rtol=2e-7 * a.is_floating_point(), atol=0)


@triton.jit
def _lookalikes(x_ptr, out_ptr):
    index = tl.arange(0, 4)
    a, b = tl.load(x_ptr + index), tl.load(x_ptr + 4 + index)
    out_ptr += tl.program_id(0) * 16 + index
    tl.store(out_ptr, tl.maximum(a, a))
    tl.store(out_ptr + 4, tl.maximum(a, b))
    tl.store(out_ptr + 8, tl.load(x_ptr + index, index < tl.program_id(0), other=1.0))
    tl.store(out_ptr + 12, tl.load(x_ptr + index, index < tl.program_id(0), other=2.0))


def test_operations_on_the_same_types_keep_their_own_operands_and_constants(device):
    x, out = torch.randn(2, 4, device=device), torch.empty(5, 4, 4, device=device)
    _lookalikes[(5,)](x, out)
    for program, rows in enumerate(out):
        masked = [x[0].where(torch.arange(4, device=device) < program, n) for n in (1.0, 2.0)]
        assert torch.equal(rows, torch.stack([x[0], x.amax(0), *masked]))


@triton.jit
def _move_words(x_ptr):
    words = (x_ptr + 1).to(tl.pointer_type(tl.int32)) + tl.arange(0, 2)
    tl.store(words + 2, tl.load(words))


@interpreter_only
def test_a_misaligned_address_is_not_rounded():
    x = torch.arange(10, dtype=torch.int16)
    _move_words[(1,)](x)
    assert x.tolist() == [0, 1, 2, 3, 4, 1, 2, 3, 4, 9]


@triton.jit
def _move_block(source, sink, row, column):
    sink.store([0, 4], source.load([row, column]))


@interpreter_only
def test_a_descriptor_pads_its_loads_and_clips_its_stores():
    x, out = torch.randn(3, 12), torch.ones(2, 8)
    descriptors = [TensorDescriptor.from_tensor(each, [4, 8]) for each in (x, out)]
    _move_block[(1,)](*descriptors, 2, 8)
    assert out.tolist() == [[1] * 4 + x[2, 8:].tolist(), [1] * 4 + [0] * 4]
    with pytest.raises(Exception, match="16 bytes"):
        _move_block[(1,)](*descriptors, 0, 1)


@interpreter_only
@pytest.mark.parametrize(("short", "access"), [(0, "load"), (1, "store")])
def test_out_of_bounds_raises(short, access):
    tensors = [torch.zeros(64), torch.zeros(64)]
    tensors[short] = tensors[short][:63]
    with pytest.raises(Exception, match=f"out-of-bounds {access}"):
        _scale[(1,)](*tensors, 1.0, 64)


@triton.jit
def _join(parts, out_ptr):
    index = tl.arange(0, 8)
    tl.store(out_ptr + index, tl.load(tl.where(index < 4, parts[0], parts[1]) + index % 4))


@interpreter_only
def test_a_load_may_span_the_tensors_of_a_tuple_but_not_the_gap_between_them():
    whole, out = torch.arange(12.0), torch.zeros(8)
    _join[(1,)]((whole[:4], whole[8:]), out)
    assert out.tolist() == [0, 1, 2, 3, 8, 9, 10, 11]
    with pytest.raises(Exception, match="out-of-bounds load"):
        _join[(1,)]((whole[:3], whole[8:]), out)


UNMENDED = """
import sys
from pathlib import Path
from kgen.specs import header
from kgen.runtime import loader
from kgen.verify import cases

for path in map(Path, sys.argv[1:]):
    spec = header.read(path)
    harness = spec.family.harness(spec.parameters)
    case = harness.sample(2)
    expected = cases.expect(case, harness.reference(), "cpu", seed=0)
    cases.check(case, loader.load_file(path), expected, "cpu", seed=0)
assert "kgen.runtime.interpreter" not in sys.modules
"""


@interpreter_only
@pytest.mark.skipif(
    triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0",
    reason="this Triton cannot interpret loops with this numpy",
)
def test_generated_files_also_run_in_the_unmended_interpreter(write_kernel):
    kernels = [
        write_kernel("layernorm", hidden_size=20_001, dtype="fp32"),
        write_kernel("gemm", n=70, k=2100, bias=True, epilogue="silu_mul"),
        write_kernel("trimul", dim=32, hidden_dim=16),
        write_kernel("trimul", dim=24, hidden_dim=20, compute_dtype="fp32"),
        write_kernel("circuit", hidden_size=8, head_dim=8, lags=1),
    ]
    paths = [kernel.path for kernel in kernels]
    subprocess.run([sys.executable, "-c", UNMENDED, *paths], cwd=ROOT, check=True)


def test_a_bfloat16_file_refuses_the_interpreter_that_would_get_it_wrong(write_kernel):
    path = write_kernel("rmsnorm", hidden_size=8, dtype="bfloat16", name="norm").path
    program = "import torch, norm; x = torch.ones(8, dtype=torch.bfloat16); norm.run(x, x)"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=path.parent, env=environment, capture_output=True
    )
    assert b"ValueError" in done.stderr and b"interpreter.mend()" in done.stderr
