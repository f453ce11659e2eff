"""Choosing a tile, and starting a kernel cheaply."""

import functools
import math
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import _C


def _require_right_bfloat16() -> None:
    """Triton's interpreter does bfloat16 arithmetic on the raw bits, unless kgen has mended it."""
    if triton.knobs.runtime.interpret:
        from triton.runtime.interpreter import InterpreterBuilder

        if InterpreterBuilder.create_fma.__module__.startswith("triton."):
            raise ValueError(
                "Triton's own interpreter gets bfloat16 wrong. Unset TRITON_INTERPRET and use a "
                "GPU, or first run `from kgen.runtime import interpreter; interpreter.mend()`"
            )


def _pick(buckets: list[tuple[float, Any]], size: int) -> Any:
    """The tile of the first bucket that holds this size."""
    for limit, tile in buckets:
        if size <= limit:
            return tile


def _pick_along(buckets: list[tuple[tuple[float, ...], Any]], sizes: tuple[int, ...]) -> Any:
    """The tile of the first bucket that holds these sizes, one for each of its axes."""
    return next(tile for limits, tile in buckets if all(map(operator.le, sizes, limits)))


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 4  # in the interpreter: few, so that persistent programs loop on small inputs too
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@functools.cache
def _has_one_gpu() -> bool:
    """Then there is no need to ask which one is current."""
    return torch.cuda.device_count() == 1


@functools.lru_cache(maxsize=1024)
def _in_order(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """With the strides of a contiguous tensor."""
    return tuple(shape), tuple(math.prod(shape[axis + 1 :]) or 1 for axis in range(len(shape)))


def _empty(beside: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """`beside.new_empty`, a microsecond sooner: Inductor's allocator skips the dispatcher."""
    is_plain = beside.is_cuda and not _C._len_torch_function_stack()
    if is_plain and (_has_one_gpu() or beside.get_device() == _C._cuda_getDevice()):
        sizes, strides = _in_order(shape)
        return _allocate_on_gpu(sizes, strides, dtype)
    return beside.new_empty(shape, dtype=dtype)


_allocate_on_gpu: Callable[..., torch.Tensor] = _C._dynamo.guards._empty_strided_cuda


class _Thread(threading.local):
    """Each thread launches a kernel the long way once, which also gives it a CUDA context."""

    def __init__(self) -> None:
        self.compiled: dict[Any, Any] = {}


_THREAD = _Thread()


def _launch(
    kernel: Any,
    tile: Any,
    grid: tuple[int, int, int],
    tensors: tuple[torch.Tensor, ...],
    others: tuple[Any, ...] = (),
    variant: Any = (),
) -> None:
    """Run `kernel[grid](*tensors, *others)`, with its last constexprs taken from the tile.

    Triton spends longer matching arguments to compiled code than a small kernel runs. Calls of
    one `variant` on aligned tensors all need the same code, so after the first they launch it
    directly. A variant of None always goes through Triton.
    """
    device = tensors[0].get_device()
    pointers = [*map(_C.TensorBase.data_ptr, tensors)]
    if _IS_ROCM and variant is not None:  # it compiles 32-bit offsets for storage under 2 GiB
        variant = (variant, *(tensor.untyped_storage().nbytes() < 2**31 for tensor in tensors))
    key = (kernel.fn, tile, device, variant) if math.gcd(16, *pointers) == 16 else None
    known = _THREAD.compiled.get(key)
    if known and (_has_one_gpu() or device == _C._cuda_getDevice()):
        _, run, setup, constants = known
        stream = _C._cuda_getCurrentRawStream(device)
        run(*grid, stream, *setup, *pointers, *others, *constants)
        return

    names = kernel.arg_names[len(tensors) + len(others) :]
    constants = [getattr(tile, name.lower()) for name in names]
    compiled = _launch_through_triton(kernel, tile, grid, (*tensors, *others, *constants), device)
    if _CAN_LAUNCH_DIRECTLY and key and variant is not None and compiled is not None:
        run, setup = compiled.run, (compiled.function,)
        if triton.__version__.startswith("3.6.") and torch.version.cuda:
            # Here `run` only adds scratch memory, which these kernels do not use.
            run, setup = run.launch, (*setup, False, run.launch_pdl, None, None)
        setup = (*setup, compiled.packed_metadata, None, None, None)  # and no profiler's hooks
        if len(_THREAD.compiled) >= _MOST_VARIANTS:  # a variant may hold a size or a stride
            _THREAD.compiled.clear()
        _THREAD.compiled[key] = (compiled, run, setup, constants)


def _launch_through_triton(
    kernel: Any, tile: Any, grid: tuple[int, int, int], arguments: tuple[Any, ...], device: int
) -> Any:
    options = {name: getattr(tile, name) for name in _OPTIONS if name in tile._fields}
    options["enable_fp_fusion"] = True  # the default changes in Triton 3.10, and with it the bits
    if getattr(tile, "maxnreg", 0):
        options["maxnreg"] = tile.maxnreg
    if getattr(tile, "pdl", False):
        options["launch_pdl"] = True
    with torch.cuda.device(device):
        if device >= 0:
            torch.cuda.is_current_stream_capturing()  # binds the context, which descriptors need
        try:
            return kernel[grid](*arguments, **options)
        except Exception as error:
            if device < 0 or _IS_ROCM or torch.cuda.get_device_capability() >= (8, 0):
                raise
            gpu = torch.cuda.get_device_name()
            raise RuntimeError(f"this kernel needs sm_80 or later; {gpu} is older") from error


# A direct launch relies on Triton's internals, so only versions that were tested take it.
_CAN_LAUNCH_DIRECTLY = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))
_IS_ROCM = torch.version.hip is not None
_MOST_VARIANTS = 4096
_OPTIONS = ("num_warps", "num_stages")
