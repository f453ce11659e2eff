"""Prints the figures of docs/experts.md: Qwen3-30B-A3B's expert block, its router included.

python docs/benchmarks/experts.py
"""

import copy
from functools import partial

import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import kgen
from kgen.patcher.quantized.experts import PackedExperts
from kgen.patcher.quantized.modules import PackedWeight
from kgen.patcher.quantized.scheme import Scheme
from kgen.runtime import timing

CONFIG = {"hidden_size": 2048, "moe_intermediate_size": 768, "norm_topk_prob": True}
PACKINGS = {"FP8": Scheme("fp8", 128, 128), "int4": Scheme("int4", 128)}
# For each number of tokens, how many inputs take turns, so that no expert is found in L2.
INPUTS = {1: 32, 4: 16, 16: 8, 256: 2, 4096: 2}
ROUNDS = 15


def packed_like(weight, scheme):
    experts, n, k = weight.shape
    scales = torch.rand(experts, *scheme.scales_shape(n, k)) * 0.004 + 0.002
    if scheme.is_integer:
        words = torch.randint(-(2**31), 2**31, (experts, n, k // 8), dtype=torch.int32)
        return PackedWeight(scheme, words, scales.to(weight.dtype), None, None, None, weight.dtype)
    values = (5 * torch.randn_like(weight)).to(torch.float8_e4m3fn)
    return PackedWeight(scheme, values, scales, None, None, None, weight.dtype)


def blocks():
    """transformers' block in two of its implementations, and those to patch."""
    config = Qwen3MoeConfig(**CONFIG, experts_implementation="grouped_mm")
    block = Qwen3MoeSparseMoeBlock(config).bfloat16().eval()
    for parameter in block.parameters():
        parameter.normal_(std=0.02)
    theirs = {"grouped_mm": block, "batched_mm": copy.deepcopy(block)}
    theirs["batched_mm"].experts.config._experts_implementation = "batched_mm"
    ours = {name: copy.deepcopy(block) for name in ("bf16", *PACKINGS)}
    for name, scheme in PACKINGS.items():
        weights = (block.experts.gate_up_proj, block.experts.down_proj)
        ours[name].experts = PackedExperts(
            block.experts, *(packed_like(w, scheme) for w in weights)
        )
    return theirs, ours


def patch_and_check(block, inputs):
    """A token whose logits tie may take another expert, so most have to agree, not all."""
    expected = torch.cat([block(x)[0] for x in inputs]).float()
    patch = kgen.patch(block, strict=True)
    got = torch.cat([block(x)[0] for x in inputs]).float()
    agree = (got - expected).norm(dim=1) < 0.02 * expected.norm(dim=1)
    assert patch.calls and got.isfinite().all() and agree.float().mean() > 0.75
    return patch


def race(theirs, ours, tokens):
    shape = (INPUTS[tokens], 1, tokens, CONFIG["hidden_size"])
    inputs = torch.randn(shape, dtype=torch.bfloat16, device="cuda").unbind()
    patches = [patch_and_check(block, inputs) for block in ours.values()]
    # batched_mm copies an expert for each token that takes it.
    entrants = ours | {n: b for n, b in theirs.items() if n == "grouped_mm" or tokens <= 16}
    clocks = {n: timing.GraphClock([partial(b, x) for x in inputs]) for n, b in entrants.items()}
    times = timing.interleaved(clocks, ROUNDS)
    for patch in patches:
        patch.undo()
    return times


@torch.no_grad()
def main():
    torch.manual_seed(0)
    with torch.device("cuda"):
        theirs, ours = blocks()
    print(torch.cuda.get_device_name())
    for tokens in INPUTS:
        times = race(theirs, ours, tokens)
        print(
            tokens, "tokens:", ", ".join(f"{n} {us:.1f} us" for n, us in times.items()), flush=True
        )


if __name__ == "__main__":
    main()
