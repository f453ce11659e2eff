"""Strategies for quantized checkpoints, over the keys and names that each maker can write.

The keys are those of AutoGPTQ 0.7, AutoAWQ 0.2, GPTQModel 7.7, auto-round 0.16, ModelOpt 0.49,
compressed-tensors 0.21 and transformers. Each strategy is given the names of the modules that stay
plain, and of those that are quantized in a second way.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

import checkpoints
import torch
import transformers
from hypothesis import strategies as st

either = st.sampled_from
BITS, GROUPS = either([4, 8]), either([32, 64, -1])


class Drawn(NamedTuple):
    config: dict  # the quantization_config
    pack: Callable  # from a weight to its stored tensors and their meaning
    pack_second: Callable
    unsupported: list[dict]  # keys that the same maker writes for what kgen does not compute
    beside: Callable = lambda config: {}  # the maker's own files, by their names


def some_of(**keys):
    return st.fixed_dictionaries({}, optional={name: st.just(keys[name]) for name in keys})


def changed(pack, change):
    def other(weight):
        tensors, twin = pack(weight)
        return {name: each for name, each in change(tensors).items() if each is not None}, twin

    return other


def fp8(block, role="weight_scale", stored=lambda scales: scales):
    """A block's side of 0 spans the weight. Scales are powers of two, and so invert exactly."""

    def pack(weight):
        (n, k), values = weight.shape, (torch.randn(weight.shape) * 30).to(torch.float8_e4m3fn)
        rows, columns = block[0] or n, block[1] or k
        scales = 2.0 ** torch.randint(-10, -7, (-(-n // rows), -(-k // columns)))
        twin = values.float() * torch.kron(scales, torch.ones(rows, columns))[:n, :k]
        return {"weight": values, role: stored(scales)}, twin

    return pack


def with_input_scale(pack):
    return changed(pack, lambda tensors: tensors | {"input_scale": torch.tensor(0.5)})


def gptq_model_keys(method, layout, plain, second, override):
    dynamic = {f"-:{re.escape(name)}": {} for name in plain}
    dynamic |= {f"+:^{re.escape(name)}$": override for name in second}
    return {
        **dict.fromkeys(("quant_method", "method"), method),
        **dict.fromkeys(("format", "checkpoint_format"), layout),
        "dynamic": dynamic,
        "lm_head": False,
        "pack_dtype": "int32",
        "meta": {"quantizer": ["gptqmodel:7.7.0"], "act_group_aware": True},
    }


GPTQ_MODEL_UNSUPPORTED = [
    {"rotation": "hadamard"},
    {"rotation": "random"},
    {"activation": {"mode": "w4a_nvfp4"}},
    {"adapter": {"name": "lora", "rank": 8}},
]


@st.composite
def gptq_settings(draw):
    flags = {"sym": draw(st.booleans()), "desc_act": draw(st.booleans())}
    return {"bits": draw(BITS), "group_size": draw(GROUPS), **flags}


@st.composite
def gptq_model(draw, plain, second):
    first, other, layout = (
        draw(gptq_settings()),
        draw(gptq_settings()),
        draw(either(["gptq", "gptq_v2"])),
    )
    config = first | gptq_model_keys("gptq", layout, plain, second, other | {"mse": 2.4})
    # A symmetric zero is written with or without the minus one, whatever the label.
    layouts = [draw(either(["gptq", "gptq_v2"])) if s["sym"] else layout for s in (first, other)]
    packs = (
        checkpoints.gptq(**settings, checkpoint_format=each)[1]
        for settings, each in zip((first, other), layouts, strict=True)
    )
    unsupported = [{"pack_dtype": "int16"}, {"format": "marlin"}, {"format": "gptq_p"}, {"bits": 3}]
    return Drawn(
        config, *packs, GPTQ_MODEL_UNSUPPORTED + unsupported, lambda c: {"quantize_config.json": c}
    )


@st.composite
def gptq_model_awq(draw, plain, second):
    sizes, sym = [draw(either([32, 64])) for _ in range(2)], draw(st.booleans())
    config = gptq_model_keys("awq", "gemm", plain, second, {"group_size": sizes[1]})
    config |= {"bits": 4, "group_size": sizes[0], "zero_point": not sym, "version": "gemm"}
    packs = (checkpoints.awq(size, zero_point=not sym)[1] for size in sizes)
    unsupported = [{"version": "gemv_fast"}, {"format": "llm-awq"}]
    return Drawn(config | {"desc_act": False}, *packs, GPTQ_MODEL_UNSUPPORTED + unsupported)


@st.composite
def gptq_model_fp8(draw, plain, second):
    blocks = {"tensor": (0, 0), "row": (1, 0), "block": (32, 64)}
    methods = [draw(either(list(blocks))) for _ in range(2)]
    first, other = (
        {"weight_scale_method": each, "weight_block_size": [32, 64] if each == "block" else None}
        for each in methods
    )
    config = gptq_model_keys("fp8", "float8_e4m3fn", plain, second, other) | first
    config |= {"bits": 8, "group_size": -1, "desc_act": False, "weight_scale_semantics": "inverse"}
    packs = (
        fp8(blocks[m], "weight_scale_inv", lambda s, m=m: 1 / (s if m == "block" else s.squeeze()))
        for m in methods
    )
    unsupported = [{"format": "float8_e5m2"}, {"weight_scale_semantics": "direct"}]
    return Drawn(config, *packs, GPTQ_MODEL_UNSUPPORTED + unsupported)


@st.composite
def by_transformers(draw, plain, second):
    """Its config classes write every key that they have."""
    skipped, unsupported = {"modules_to_not_convert": [*plain, "lm_head"]}, []
    method = draw(either(["gptq", "awq", "fp8", "fp8 tensor", "fbgemm"]))
    if method == "gptq":
        settings = draw(gptq_settings())
        config, pack = transformers.GPTQConfig(**settings), checkpoints.gptq(**settings)[1]
        return Drawn(config.to_dict() | skipped, pack, pack, [{"bits": 2}, {"group_size": 16}])
    if method == "awq":
        config, pack = transformers.AwqConfig(group_size=32, **skipped), checkpoints.awq()[1]
        unsupported = [{"version": "gemv"}, {"backend": "llm-awq"}]
    elif method == "fbgemm":
        config, pack = transformers.FbgemmFp8Config(**skipped), fp8((1, 0))
    elif method == "fp8":
        form, dtype = draw(either([("float", torch.float32), ("ue8m0", torch.float8_e8m0fnu)]))
        config = transformers.FineGrainedFP8Config("dynamic", [32, 32], scale_fmt=form, **skipped)
        pack = fp8((32, 32), "weight_scale_inv", lambda scales: scales.to(dtype))
        unsupported = [{"expert_dtype": "fp4"}, {"fmt": "e5m2"}]
    else:
        config = transformers.FineGrainedFP8Config("static", None, **skipped)
        pack = with_input_scale(fp8((0, 0), "weight_scale_inv", torch.squeeze))
    return Drawn(config.to_dict(), pack, pack, unsupported)


@st.composite
def auto_round(draw, plain, second):
    label = draw(either(["", ":auto_gptq", ":gptqmodel", ":auto_awq"]))
    settings, packs = [], []
    for _ in range(2):
        sym = draw(st.booleans())
        if label == ":auto_awq":
            bits, size = 4, draw(either([32, 64]))
            packs.append(checkpoints.awq(size, zero_point=not sym)[1])
        else:
            bits, size = draw(BITS), draw(GROUPS)
            layout = "gptq" if label == ":auto_gptq" else "gptq_v2"
            pack = checkpoints.gptq(bits, size, sym, checkpoint_format=layout)[1]
            packs.append(changed(pack, lambda tensors: tensors | {"g_idx": None}))
        settings.append({"bits": bits, "group_size": size, "sym": sym, "data_type": "int"})
    spell = draw(either([str, lambda name: f".*{re.escape(name)}.*"]))
    extra = {spell(name): {"bits": 16, "data_type": "float", "act_bits": 16} for name in plain}
    extra |= {spell(name): settings[1] for name in second}
    tuning = some_of(iters=1000, lr=0.001, nsamples=512, low_gpu_mem_usage=True, amp=False)
    config = {"quant_method": "auto-round", "packing_format": f"auto_round{label}", **settings[0]}
    config |= {"autoround_version": "0.16.1", "extra_config": extra, **draw(tuning)}
    unsupported = [
        {"rotation_config": {"hadamard_type": "hadamard"}},
        {"spinquant_config": {"r1": True}},
        {"data_type": "mx_fp"},
        {"super_bits": 6},
        {"packing_format": "auto_round:llm_compressor"},
    ]
    return Drawn(config, *packs, unsupported)


@st.composite
def modelopt(draw, plain, second):
    packs = {
        "FP8": with_input_scale(fp8((0, 0), stored=torch.squeeze)),
        "FP8_PER_CHANNEL_PER_TOKEN": fp8((1, 0), stored=torch.flatten),
        "FP8_PB_WO": fp8((32, 32), stored=lambda scales: scales[:, None, :, None]),
        "W8A16": changed(
            checkpoints.compressed("int-quantized", strategy="channel")[1],
            lambda tensors: tensors | {"weight_scale": tensors["weight_scale"].flatten()},
        ),
    }
    algorithm, star = draw(either(list(packs))), draw(either(["", "*"]))
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "producer": {"name": "modelopt"}}
    config |= {"ignore": [name + star for name in [*plain, "lm_head"]]}
    config |= {"group_size": 32} if algorithm == "FP8_PB_WO" else {}
    config |= draw(some_of(kv_cache_scheme={"dynamic": False, "num_bits": 8, "type": "float"}))

    def own_file(config):
        names = {"ignore": "exclude_modules", "kv_cache_scheme": "kv_cache_quant_algo"}
        stated = {names.get(k, k): config[k] for k in config.keys() - {"quant_method", "producer"}}
        return {"hf_quant_config.json": {"producer": config["producer"], "quantization": stated}}

    unsupported = [
        {"quant_algo": each} for each in ("NVFP4_AWQ", "W4A16_AWQ", "W8A8_SQ_PER_CHANNEL")
    ]
    return Drawn(config, packs[algorithm], packs[algorithm], unsupported, own_file)


@st.composite
def compressed_tensors(draw, plain, second):
    is_float, groups, packs = draw(st.booleans()), {}, []
    spell = draw(either([str, lambda name: f"re:{re.escape(name)}$"]))
    for index, targets in enumerate([["Linear"], [*map(spell, second)]]):
        blocks = [{"strategy": "block", "block_structure": [32, 32]}] * is_float
        rows = [{"strategy": "tensor"}, {"strategy": "channel"}]
        weights = draw(either([*rows, {"strategy": "group", "group_size": 32}, *blocks]))
        if is_float:
            compression, weights = "float-quantized", weights | {"type": "float"}
        else:
            compression = "pack-quantized"
            weights = weights | {"num_bits": draw(BITS), "symmetric": draw(st.booleans())}
        config, pack = checkpoints.compressed(compression, **weights)
        if weights.get("symmetric", True) and draw(st.booleans()):  # as early versions store them
            dtype = torch.float8_e4m3fn if is_float else torch.int8
            zeros = lambda t, d=dtype: torch.zeros_like(t["weight_scale"], dtype=d)  # noqa: E731
            pack = changed(pack, lambda t, zeros=zeros: t | {"weight_zero_point": zeros(t)})
        groups[f"group_{index}"] = config["config_groups"]["group_0"] | {"targets": targets}
        packs.append(pack)
    config |= {"config_groups": groups, "ignore": ["lm_head", *map(spell, plain)]}
    config |= draw(some_of(version="0.21.0", sparsity_config={}, transform_config={}))
    nested = groups["group_0"] | {"weights": {"group_size": 32, "sub_block_structure": [1, 32]}}
    unsupported = [
        {"transform_config": {"config_groups": {"R1": {"type": "hadamard"}}}},
        {"sparsity_config": {"format": "sparse-24-bitmask"}},
        {"moe_sparsity_config": {"num_experts_per_layer": [2, 3]}},
        {"config_groups": groups | {"group_0": nested}},
    ]
    return Drawn(config, *packs, unsupported)


MAKERS = [
    gptq_model,
    gptq_model_awq,
    gptq_model_fp8,
    by_transformers,
    auto_round,
    modelopt,
    compressed_tensors,
]
