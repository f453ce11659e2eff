"""The code that generated files carry, as the modules that it is copied from."""

import itertools
import threading
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from triton.backends import backends

from kgen.runtime import loader
from templates.library import aliasing, launch

MEMORY = torch.zeros(4096, dtype=torch.uint8)


@st.composite
def views(draw):
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), max_size=3))
    dtype = draw(st.sampled_from([torch.uint8, torch.float16, torch.float32]))
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    return MEMORY.view(dtype).as_strided(shape, strides, draw(st.integers(0, 20)))


def bytes_of(view):
    indices = itertools.product(*map(range, view.shape))
    elements = (view.storage_offset() + sum(map(int.__mul__, at, view.stride())) for at in indices)
    return {element * view.itemsize + byte for element in elements for byte in range(view.itemsize)}


@given(views(), views())
@settings(max_examples=1000, deadline=None)
def test_two_views_overlap_only_if_they_share_a_byte(a, b):
    assert aliasing._share_a_byte(a, b) == bool(bytes_of(a) & bytes_of(b))


def test_the_halves_of_a_chunk_are_apart_and_a_shifted_half_is_not():
    whole = torch.empty(1000, 64)
    left, right = whole.chunk(2, dim=-1)
    aliasing._check_writable("out", left, x=right)
    with pytest.raises(ValueError, match="out overlaps x"):
        aliasing._check_writable("out", left, x=whole[:, 31:63])


class Tile(NamedTuple):
    num_warps: int


class Kernel:
    """Notes which launches go through Triton, and with which options."""

    fn, arg_names = object(), ("x_ptr",)

    def __init__(self, error=None):
        self.options, self._error = [], error

    def __getitem__(self, grid):
        def run(*arguments, **options):
            if self._error:
                raise self._error
            self.options.append(options)
            return SimpleNamespace(run=lambda *_: None, function=0, packed_metadata=0)

        return run


@pytest.fixture
def start(monkeypatch):
    """Launches as on a GPU."""
    monkeypatch.setattr(launch, "_THREAD", launch._Thread())
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: -1, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    return lambda kernel, tensor: launch._launch(kernel, Tile(4), (1, 1, 1), (tensor,))


@pytest.mark.parametrize("backend", backends)
def test_the_launch_key_tells_apart_what_each_back_end_does(backend, start, monkeypatch):
    monkeypatch.setattr(launch, "_IS_ROCM", backend == "amd")
    specialization = backends[backend].compiler.get_tensor_specialization
    small, large = torch.empty(64, dtype=torch.uint8), torch.empty(2**31, dtype=torch.uint8)
    specialization(small, align=True)  # the first call only looks for torch
    for first, second in itertools.permutations(
        [small, small[16:], small[1:], large, large[:16]], 2
    ):
        kernel = Kernel()
        kernel.fn = object()
        start(kernel, first)
        start(kernel, second)
        is_alike = specialization(first, align=True) == specialization(second, align=True)
        assert is_alike or len(kernel.options) == 2


def test_the_direct_launches_that_are_kept_have_a_bound(start, monkeypatch):
    monkeypatch.setattr(launch, "_MOST_VARIANTS", 8)
    kernel, x = Kernel(), torch.empty(4)
    for stride in range(20):
        for _ in range(2):
            launch._launch(kernel, Tile(4), (1, 1, 1), (x,), variant=stride)
    assert len(launch._THREAD.compiled) <= 8 and len(kernel.options) == 20


def test_each_thread_first_launches_through_triton_and_fusion_is_explicit(start):
    kernel, x = Kernel(), torch.empty(4)
    start(kernel, x)
    start(kernel, x)
    thread = threading.Thread(target=start, args=(kernel, x))
    thread.start()
    thread.join()
    assert kernel.options == [{"num_warps": 4, "enable_fp_fusion": True}] * 2


@pytest.mark.parametrize(
    ("capability", "words"), [((7, 5), "needs sm_80 or later"), ((8, 0), "no mma")]
)
def test_a_failure_on_an_older_gpu_says_so(capability, words, monkeypatch):
    fakes = {"get_device_capability": lambda: capability, "get_device_name": lambda: "Tesla T4"}
    fakes |= {"device": lambda index: torch.no_grad(), "is_current_stream_capturing": bool}
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    with pytest.raises(RuntimeError, match=words):
        launch._launch_through_triton(Kernel(RuntimeError("no mma")), Tile(4), (1, 1, 1), (), 0)


@pytest.fixture
def norm(load_kernel):
    return load_kernel("rmsnorm", hidden_size=8, dtype="fp32")


def test_a_negated_view_has_its_values(norm, device):
    x, weight = torch.randn(3, 8, dtype=torch.complex64, device=device).conj().imag, torch.ones(8)
    weight = weight.to(device)
    assert x.is_neg() and torch.equal(norm.run(x, weight), norm.run(x.clone(), weight))


@pytest.mark.parametrize(
    "trace", [lambda f, *inputs: make_fx(f)(*inputs), lambda f, *inputs: torch.jit.trace(f, inputs)]
)
def test_a_trace_records_the_operator(trace, norm, device):
    x, other = torch.randn(2, 3, 8, device=device)
    traced = trace(lambda x, weight: norm.run(x, weight), x, x[0].clone())
    assert torch.equal(traced(other, x[0]), norm.run(other, x[0]))


def test_only_identical_files_share_an_operator(write_kernel):
    text = write_kernel("rmsnorm", hidden_size=8).path.read_text()
    texts = {"first": text, "second": text, "edited": text.replace("1e-5)", "1e-4)")}
    first, second, edited = (loader.load_source(t, name=n)._run_operator for n, t in texts.items())
    assert first is second is not edited
