"""Known answers, and calls that the verifier's cases do not make."""

import subprocess
import sys
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from kgen.kit import targets
from kgen.runtime import loader

H100 = targets.find("h100")
hopper_or_interpreter = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0),
    reason="runs the H100's tiles",
)


def whole_numbers(*shape, device):
    """Their products and sums are exact, in any order."""
    return torch.randint(-2, 3, shape, device=device).half()


def test_silu_mul_gates_the_second_half_by_the_first(load_kernel, device):
    module = load_kernel("gemm", n=4, k=1, dtype="fp32", epilogue="silu_mul", bias=True)
    B = torch.tensor([[1.0], [-1.0], [3.0], [5.0]], device=device)
    bias = torch.tensor([0.0, 1.0, 0.0, -1.0], device=device)
    result = module.run(torch.tensor([2.0], device=device), B, bias)
    assert result.tolist() == pytest.approx([1.761594 * 6, -0.268941 * 9], rel=1e-5)


def test_the_residual_is_added_before_rounding(load_kernel, device):
    module = load_kernel("gemm", n=1, k=2, epilogue="add")
    A, B, residual = (torch.tensor(x, device=device).half() for x in ([2048, 1], [[1, 1]], [-2048]))
    assert module.run(A, B, residual).item() == 1


def test_float32_is_not_tf32(load_kernel, device):
    module = load_kernel("gemm", n=1, k=1, dtype="fp32")
    A = torch.full((1, 1), 1 + 2**-20, device=device)
    assert module.run(A, torch.ones_like(A)).item() == 1 + 2**-20


@hopper_or_interpreter
@pytest.mark.parametrize(
    ("entry", "tile"),
    [
        ({"n": 200, "epilogue": "add"}, {"block_m": 64, "block_n": 96}),
        ({"n": 72, "epilogue": "add"}, {"block_m": 48, "block_n": 64}),
        ({"n": 72, "epilogue": "add"}, {"block_m": 48, "block_n": 64, "tma": False}),
    ],
)
@pytest.mark.parametrize("persistent", [False, True])
def test_blocks_that_move_inside_write_each_element(entry, tile, persistent, load_kernel, device):
    pins = {"block_k": 64, "split_k": 3, "persistent": persistent, **tile}
    module, n = load_kernel("gemm", k=136, tile=pins, **entry), entry["n"]
    B = whole_numbers(n, 136, device=device)
    for rows in (17, 33, 50, 65, 100, 200):
        A, residual = whole_numbers(rows, 136, device=device), whole_numbers(rows, n, device=device)
        with loader.steered(module, H100):
            assert torch.equal(module.run(A, B, residual), F.linear(A, B) + residual)


def launches(module, rows, multiprocessors=132):
    """Each as (tile, programs, (first row, end row, tiles, first tile, splits))."""
    return module._plan("h100", rows, (module.N.value,), multiprocessors)


def test_a_last_wave_is_merged_split_or_handed_on(load_kernel):
    module = load_kernel("gemm", n=4096, k=14336, tile={})
    spans = {
        rows: [scalars[:4] for *_, scalars in launches(module, rows)]
        for rows in (2048, 2053, 4400, 1500)
    }
    assert spans[2048] == [(0, 2048, 256, 0)]
    assert spans[2053] == [(0, 1024, 128, 0), (1024, 2053, 128, 0)]
    assert spans[4400] == [(0, 4400, 528, 0), (0, 4400, 32, 528)]
    assert [span[:2] for span in spans[1500]] == [(0, 1024), (1024, 1500)]


@pytest.mark.parametrize(("rows", "programs"), [(2048, 128), (3072, 128), (4224, 132)])
def test_persistent_waves_are_of_equal_size(rows, programs, load_kernel):
    ((_, found, _),) = launches(load_kernel("gemm", n=4096, k=14336), rows)
    assert found == programs


@pytest.mark.parametrize(("n", "k"), [(4096, 14336), (28672, 4096), (576, 1536), (50257, 768)])
@pytest.mark.parametrize("multiprocessors", [78, 114, 132, 148])
@pytest.mark.parametrize("last", [None, (256, 192), (192, 256)], ids=str)
def test_launches_cover_each_tile_once_in_a_bounded_workspace(
    n, k, multiprocessors, last, load_kernel
):
    module = load_kernel("gemm", n=n, k=k)
    if last:
        table = module.TILES["h100"]
        limit, tile = table.pop()
        table.append((limit, tile._replace(block_m=last[0], block_n=last[1])))
    for rows in range(1, 9000, 37):
        launched, needed = Counter(), {}
        for tile, _, scalars in launches(module, rows, multiprocessors):
            first_row, end_row, tiles, first_tile, splits = (*scalars, 0, 1)[:5]
            assert first_tile == launched[first_row, end_row]
            launched[first_row, end_row] += tiles
            down = -(-(end_row - first_row) // tile.block_m)
            needed[first_row, end_row] = down * -(-n // tile.block_n)
            assert splits == 1 or 4 * splits * tiles * tile.block_m * tile.block_n < 64 * 2**20
        assert launched == needed
        starts, ends = zip(*needed, strict=True)
        assert (*starts, rows) == (0, *ends)


@hopper_or_interpreter
@pytest.mark.parametrize("parts", [(128, 64, 64), (100, 1, 155), (250, 6)])
@pytest.mark.parametrize("tile", [{"block_n": 96, "split_k": 2}, {"block_n": 64, "tma": False}])
def test_several_weights_give_what_their_stack_gives(parts, tile, load_kernel, device):
    module = load_kernel(
        "gemm", n=256, k=128, bias=True, tile={"block_m": 64, "block_k": 64, **tile}
    )
    A, B, bias = (whole_numbers(*shape, device=device) for shape in ((70, 128), (256, 128), (256,)))
    weights, biases = ([part.clone() for part in whole.split(parts)] for whole in (B, bias))
    with loader.steered(module, H100):
        assert torch.equal(module.run(A, weights, biases), F.linear(A, B, bias))


def test_weights_of_aligned_sizes_need_no_more_tiles_than_their_stack(load_kernel):
    module = load_kernel("gemm", n=6144, k=4096)
    for rows in range(1, 3000, 31):
        assert module._plan("h100", rows, (4096, 1024, 1024), 132) == launches(module, rows)


def test_batch_invariant_rows_keep_their_bits(load_kernel, device):
    module = load_kernel("gemm", n=40, k=2048, dtype="fp32", batch_invariant=True)
    A, B = torch.randn(130, 2048, device=device), torch.randn(40, 2048, device=device)
    whole = module.run(A, B)
    for rows in (1, 16, 17, 129):
        assert torch.equal(module.run(A[-rows:], B), whole[-rows:])


def test_it_replaces_a_linear_layer_under_torch_compile(load_kernel, device):
    module = load_kernel("gemm", n=24, k=8, dtype="fp32", bias=True, epilogue="add")
    layer = torch.nn.Linear(8, 24, device=device)

    def block(x, residual, out):
        module.run(x, layer.weight, layer.bias, residual, out=out)
        return module.run(x, layer.weight, layer.bias, out)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for rows in (1, 7, 64):
        x, residual, out = (torch.randn(2, rows, width, device=device) for width in (8, 24, 24))
        with torch.no_grad():
            torch.testing.assert_close(compiled(x, residual, out), 2 * layer(x) + residual)
            torch.testing.assert_close(out, layer(x) + residual)


ALONE = """
import sys
sys.modules["kgen"] = None
import torch, alone
assert not torch.cuda.is_initialized()
if sys.argv[1] == "cuda":
    A, B = torch.ones(300, 64, device="cuda").half(), torch.ones(48, 64, device="cuda").half()
    assert alone.run(A, B).eq(64).all()
"""


def test_a_file_stands_alone_without_kgen(write_kernel, tmp_path, device):
    write_kernel("gemm", n=48, k=64, name="alone")
    subprocess.run([sys.executable, "-c", ALONE, device], cwd=tmp_path, check=True)
