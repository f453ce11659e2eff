"""A prompt, a second turn and some steps give what transformers' own modules give in one call."""

from contextlib import nullcontext

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next

from kgen.kit import targets
from kgen.runtime import loader

SIZES = {"key_heads": 2, "value_heads": 4, "key_dim": 16, "value_dim": 32}
MODULES = {
    "split": (qwen3_5.Qwen3_5GatedDeltaNet, qwen3_5.Qwen3_5TextConfig, ("qkv", "z", "b", "a")),
    "interleaved": (qwen3_next.Qwen3NextGatedDeltaNet, qwen3_next.Qwen3NextConfig, ("qkvz", "ba")),
}


def make_module(layout, device):
    module_type, config_type, _ = MODULES[layout]
    config = config_type(
        hidden_size=48,
        num_hidden_layers=4,
        linear_num_key_heads=SIZES["key_heads"],
        linear_num_value_heads=SIZES["value_heads"],
        linear_key_head_dim=SIZES["key_dim"],
        linear_value_head_dim=SIZES["value_dim"],
    )
    torch.manual_seed(0)
    module = module_type(config, 0).requires_grad_(False)
    module.A_log.normal_(-3)
    module.dt_bias.normal_()
    module.norm.weight.normal_(1, 0.3)
    module.out_proj = torch.nn.Identity()
    return module.to(device)


@pytest.mark.kernels
@pytest.mark.parametrize(("layout", "block_v"), [("split", 16), ("interleaved", 32)])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
def test_gives_the_modules_output(layout, block_v, dtype, bound, load_kernel, device):
    module, hidden = make_module(layout, device), torch.randn(2, 75, 48).to(device)
    projections = [getattr(module, f"in_proj_{name}") for name in MODULES[layout][2]]
    x = torch.cat([projection(hidden) for projection in projections], -1).to(dtype)
    weights = (module.conv1d.weight[:, 0].to(dtype), module.A_log, module.dt_bias)
    weights += (module.norm.weight,)
    kernel = load_kernel(
        "gated_delta_net", **SIZES, layout=layout, dtype=dtype, tile={"block_v": block_v}
    )
    conv_state = x.new_full((3, 8, module.conv_dim), torch.nan)
    state = torch.full((3, 2, 4, 16, 32), torch.nan, device=device)

    def int32(*numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=device)

    slots, y = int32(2, 0), [[], []]
    # Pins reach only the H100's tiles.
    with loader.steered(kernel, targets.find("h100")) if device == "cpu" else nullcontext():
        for pasts, ends in (((0, 0), (65, 2)), ((65, 2), (72, 72))):
            rows = [x[i, pasts[i] : ends[i]] for i in range(2)]
            counts = [len(each) for each in rows]
            indices = (slots, int32(*ends), int32(0, counts[0]), int32(*counts))
            packed = kernel.prefill(torch.cat(rows), conv_state, state, *indices, *weights)
            for own, part in zip(y, packed.split(counts), strict=True):
                own.append(part)
        steps = [
            kernel.run(x[:, token], conv_state, state, slots, int32(token, token) + 1, *weights)
            for token in range(72, 75)
        ]
    got = torch.cat([torch.stack([torch.cat(own) for own in y]), torch.stack(steps, 1)], 1)
    expected = module(hidden)
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < bound
