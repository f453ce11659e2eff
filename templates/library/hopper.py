"""What the Gluon kernels share: Hopper's layouts, barriers and copies."""

from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma


@triton.constexpr_function
def _sums_layout(width, bits=16):
    """Of 64 rows of a dot's result, in a warp group. `bits` are those of its operands."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@triton.constexpr_function
def _operand_layout(width, neighbours=2):
    """Of that dot's left operand. A thread has this many neighbouring columns at a time."""
    return gl.DotOperandLayout(0, _sums_layout(width), neighbours)


@triton.constexpr_function
def _rows_layout(vector, lanes):
    """Of rows in memory: this many lanes share a row, and each has a vector of it at a time."""
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def _indices(ROWS: tl.constexpr, COLUMNS: tl.constexpr, LAYOUT: tl.constexpr):
    """The row and the column of each element of a block."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    return row, gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _zero_sums(WIDTH: tl.constexpr):
    return gl.zeros((64, WIDTH), gl.float32, _sums_layout(WIDTH))


@gluon.jit
def _inferred(block):
    """In whichever layout its use needs, for a function that names none."""
    return gl.convert_layout(block, gl.AutoLayout())


@gluon.jit
def _split_columns(block, WIDTH: tl.constexpr):
    """Into blocks of at most this width, from left to right. No value leaves its thread."""
    blocks = (block,)
    for _ in gl.static_range(4):
        if blocks[0].shape[1] > WIDTH:
            halves = ()
            for index in gl.static_range(len(blocks)):
                each = blocks[index]
                sides = each.reshape(each.shape[0], 2, each.shape[1] // 2)
                halves += gl.split(sides.permute(0, 2, 1))
            blocks = halves
    return blocks


@gluon.jit
def _matrices(DTYPE: tl.constexpr, COUNT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Shared memory, swizzled as the tensor cores read it."""
    LAYOUT: tl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, WIDTH], DTYPE)
    return gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, WIDTH], LAYOUT)


@gluon.jit
def _buffers(descriptor, COUNT: tl.constexpr):
    """Shared memory for this many of a descriptor's blocks."""
    SHAPE: tl.constexpr = descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + SHAPE, descriptor.layout)  # noqa: RUF005


@gluon.jit
def _barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    hopper.fence_async_shared()  # so that TMA sees them
    return barriers


@gluon.jit
def _ring(SLOTS: tl.constexpr, WRITERS: tl.constexpr, READERS: tl.constexpr):
    """The barriers of buffers that steps take in turn: one that says full, and one empty."""
    return _barriers(SLOTS, WRITERS), _barriers(SLOTS, READERS)


@gluon.jit
def _acquire(ring, step):
    """Wait until a step's slot is empty. Returns the slot, and the barrier that says it is full."""
    full, empty = ring
    slot = step % full.shape[0]
    mbarrier.wait(empty.index(slot), step // full.shape[0] & 1 ^ 1)
    return slot, full.index(slot)


@gluon.jit
def _receive(ring, step):
    """Wait until a step's slot is full, and return it."""
    full, _ = ring
    slot = step % full.shape[0]
    mbarrier.wait(full.index(slot), step // full.shape[0] & 1)
    return slot


@gluon.jit
def _release(ring, step):
    """This warp group has read a step's slot."""
    _, empty = ring
    _sync_warps()  # one thread arrives for all of them
    mbarrier.arrive(empty.index(step % empty.shape[0]))


@gluon.jit
def _publish():
    """Let TMA and the tensor cores see what all the warps have written to shared memory."""
    hopper.fence_async_shared()
    _sync_warps()


@gluon.jit
def _store_block(descriptor, place, buffer):
    """Start to copy a buffer to memory."""
    _publish()
    _tma_store(descriptor, place, buffer)


@gluon.jit
def _await_stores(PENDING: tl.constexpr):
    """Until TMA has read the buffers of all but this many of the latest stores."""
    tma.store_wait(PENDING)
    _sync_warps()  # only the thread that started them has waited


def _renamed(module: Any, name: str, formerly: str) -> Any:
    return getattr(module, name, None) or getattr(module, formerly, None)


# Gluon has renamed these since Triton 3.6.
_copy_async = _renamed(async_copy, "async_load", formerly="async_copy_global_to_shared")
_sync_warps = _renamed(gl, "barrier", formerly="thread_barrier")
_tma_load = _renamed(tma, "async_load", formerly="async_copy_global_to_shared")
_tma_store = _renamed(tma, "async_store", formerly="async_copy_shared_to_global")
