"""The simplest ring: one warp copies into two slots in turn, and a warp group reads them."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
WARP_GROUP = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def write(slots, full, empty, source_ptr):
    for step in range(8):
        mbarrier.wait(empty.index(step % 2), step // 2 & 1 ^ 1)
        copy_async(slots.index(step % 2), source_ptr + step * 128 + gl.arange(0, 128, WARP))
        async_copy.mbarrier_arrive(full.index(step % 2), increment_count=False)


@gluon.jit
def read(slots, full, empty, out_ptr):
    for step in range(8):
        mbarrier.wait(full.index(step % 2), step // 2 & 1)
        values = slots.index(step % 2).load(WARP_GROUP)
        gl.store(out_ptr + step * 128 + gl.arange(0, 128, WARP_GROUP), values)
        sync_warps()
        mbarrier.arrive(empty.index(step % 2))


@gluon.jit
def handover_kernel(source_ptr, out_ptr):
    slots = gl.allocate_shared_memory(gl.int32, [2, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    full = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(2):
        mbarrier.init(full.index(slot), 32)
        mbarrier.init(empty.index(slot), 1)
    reader, writer = (slots, full, empty, out_ptr), (slots, full, empty, source_ptr)
    gl.warp_specialize([(read, reader), (write, writer)], [1], [232])


if __name__ == "__main__":
    source = torch.arange(8 * 128, dtype=torch.int32, device="cuda")
    out = torch.zeros_like(source)
    handover_kernel[(8,)](source, out, num_warps=4)
    assert torch.equal(out, source)
    print("handed over")
