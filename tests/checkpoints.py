"""Quantized checkpoints, packed by each format's makers, with twins that those makers expanded."""

import importlib
import json
import shutil
import sys
from functools import cache, partial
from pathlib import Path
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file, save_file


@cache
def makers_module(name):
    """From the Makefile's PACKERS, without their `__init__.py`, and unseen by other packages."""
    top, *inner, _ = name.split(".")
    homes = [home for folder in sys.path if (home := Path(folder, "packers", top)).is_dir()]
    if not homes:
        pytest.skip(f"needs {top}")
    for depth in range(len(inner) + 1):
        package = ModuleType(".".join([top, *inner[:depth]]))
        package.__path__ = [str(homes[0].joinpath(*inner[:depth]))]
        sys.modules[package.__name__] = package
    try:
        return importlib.import_module(name)
    finally:
        for loaded in [each for each in sys.modules if each.partition(".")[0] == top]:
            del sys.modules[loaded]


def on_a_grid(weight, bits, size, is_symmetric, groups=None, least_zero=0):
    """A linear layer of this shape whose every weight some integer gives, with scales and zeros."""
    n, k = weight.shape
    groups = torch.arange(k) // size if groups is None else groups
    scales = ((torch.rand(n, -(-k // size)) + 0.5) * 0.25 / 2**bits).half()
    zeros = torch.randint(least_zero, 2**bits, scales.shape).float()
    zeros = zeros.fill_(2 ** (bits - 1)) if is_symmetric else zeros
    linear = torch.nn.Linear(k, n, bias=False)
    linear.weight.data = (torch.randint(2**bits, (n, k)) - zeros[:, groups]) * scales[:, groups]
    return linear, scales, zeros


def gptq(bits=4, group_size=32, sym=False, desc_act=False, checkpoint_format="gptq"):
    config = {"quant_method": "gptq", **locals()}
    theirs = makers_module("auto_gptq.nn_modules.qlinear.qlinear_cuda")

    def pack(weight):
        n, k = weight.shape
        size = k if group_size == -1 else group_size
        groups = ((torch.randperm(k) if desc_act else torch.arange(k)) // size).int()
        linear, scales, zeros = on_a_grid(weight, bits, size, sym, groups, least_zero=1)
        packed = theirs.QuantLinear(bits, group_size, k, n, bias=False)
        packed.pack(linear, scales.float(), zeros, groups)
        tensors, twin = packed.state_dict(), packed(torch.eye(k)).T
        if checkpoint_format == "gptq_v2":
            tensors["qzeros"] = tensors["qzeros"] + (0x11111111 if bits == 4 else 0x01010101)
        return tensors | {"scales": tensors["scales"].half()}, twin

    return config, pack


def awq(group_size=32, zero_point=True):
    config = {"quant_method": "awq", "bits": 4, "version": "GEMM", **locals()}
    theirs = makers_module("awq.modules.linear.gemm")

    def pack(weight):
        linear, scales, zeros = on_a_grid(weight, 4, group_size, not zero_point)
        factors = {"scales": scales.T.float(), "zeros": zeros.T}
        packed = theirs.WQLinear_GEMM.from_linear(linear, 4, group_size, **factors)
        twin = theirs.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, group_size)
        return packed.state_dict(), twin.T

    return config, pack


def compressed(compression, inputs=None, **weights):
    theirs = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor

    scheme = theirs.QuantizationScheme(
        targets=["Linear"], weights=weights, input_activations=inputs
    )
    groups = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    config = theirs.QuantizationConfig(format=compression, **groups).model_dump(mode="json")
    compressor = BaseCompressor.get_value_from_registry(compression)

    def pack(weight):
        (n, k), given = weight.shape, scheme.weights
        rows, columns = given.block_structure or (1, given.group_size or k)
        shape = (1,) if given.strategy == "tensor" else (-(-n // rows), -(-k // columns))
        size = 0.002 if given.type == "float" else 0.4 / 2**given.num_bits
        tensors = {"weight": weight, "weight_scale": ((torch.rand(shape) + 0.5) * size).half()}
        if not given.symmetric:
            tensors["weight_zero_point"] = torch.randint(-8, 8, shape, dtype=torch.int8)
        tensors = compressor.compress(tensors, scheme)
        twin = compressor.decompress(tensors, scheme)["weight"]
        return tensors | ({"input_scale": torch.ones(1)} if inputs else {}), twin

    return config, pack


def fp8(block=(32, 64)):
    """transformers holds this format's loader, which one test compares with these twins."""
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}

    def pack(weight):
        (n, k), (rows, columns) = weight.shape, block or weight.shape
        scales = (torch.rand(-(-n // rows), -(-k // columns)) + 0.5) * 0.002
        values = (weight / 0.002).clamp(-448, 448).to(torch.float8_e4m3fn)
        twin = values.float() * torch.kron(scales, torch.ones(rows, columns))[:n, :k]
        factors = {"weight_scale_inv": scales} if block else {"weight_scale": scales.reshape(())}
        return {"weight": values, **factors}, twin

    return config, pack


def fp4(kind="nvfp4", global_scale=None):
    """NVFP4's global scale, by which its makers divide, is else the one that they would choose."""
    theirs = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor

    compression = f"{kind}-pack-quantized"
    scheme = theirs.preset_name_to_scheme(kind.upper(), ["Linear"])
    groups = {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    config = theirs.QuantizationConfig(format=compression, **groups).model_dump(mode="json")
    compressor = BaseCompressor.get_value_from_registry(compression)

    def pack(weight):
        low, high = weight.float().unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
        whole = theirs.utils.generate_gparam(low.min(), high.max()) if kind == "nvfp4" else None
        whole = whole if global_scale is None else torch.tensor([global_scale])
        scales, _ = theirs.utils.calculate_qparams(low, high, scheme.weights, whole)
        tensors = {"weight": weight, "weight_scale": scales}
        if whole is not None:
            tensors |= {"weight_global_scale": whole, "input_global_scale": torch.ones(1)}
        tensors = compressor.compress(tensors, scheme)
        return tensors, compressor.decompress(tensors, scheme)["weight"]

    return config, pack


def modelopt_nvfp4(global_scale=None):
    """It has compressed-tensors' bytes under other names, and its whole scale multiplies."""
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    _, theirs = fp4(global_scale=global_scale)
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8

    def pack(weight):
        own, _ = theirs(weight)
        tensors = {"weight": own["weight_packed"], "weight_scale": own["weight_scale"]}
        whole = 1 / own["weight_global_scale"][0]
        scales = (own["weight_scale"].float() * whole).repeat_interleave(16, 1)
        twin = unpack_fp4_from_uint8(own["weight_packed"], *weight.shape).float() * scales
        return tensors | {"weight_scale_2": whole, "input_scale": torch.ones(())}, twin

    return config | {"ignore": ["lm_head"]}, pack


packed = partial(compressed, "pack-quantized")
floats = partial(compressed, "float-quantized", type="float")
_STATIC = {"strategy": "tensor", "num_bits": 8}
FORMATS = {
    "gptq": gptq,
    "gptq, symmetric": partial(gptq, sym=True, group_size=64),
    "gptq, act order": partial(gptq, desc_act=True),
    "gptq, int8 rows": partial(gptq, bits=8, group_size=-1, desc_act=True),
    "gptq_v2": partial(gptq, checkpoint_format="gptq_v2"),
    "awq": awq,
    "ct int4": partial(packed, num_bits=4, group_size=32),
    "ct int4, zeros": partial(packed, num_bits=4, group_size=32, symmetric=False),
    "ct int8 rows, zeros": partial(packed, strategy="channel", symmetric=False),
    "ct int4 tensor, zero": partial(packed, num_bits=4, strategy="tensor", symmetric=False),
    "ct w8a8": partial(compressed, "int-quantized", _STATIC, strategy="channel"),
    "ct fp8 rows": partial(floats, strategy="channel"),
    "ct fp8 tensor": partial(floats, _STATIC | {"type": "float"}, strategy="tensor"),
    "ct fp8 blocks": partial(floats, strategy="block", block_structure=[32, 32]),
    "fp8 blocks": fp8,
    "fp8 tensor": partial(fp8, None),
}


def is_projection(module):
    return "vision" not in module and module.endswith(("_proj", ".w1", ".w2", ".w3"))


def write(model, folder, config, pack, chosen=is_projection):
    """The folders of the checkpoint and of its twin."""
    quantized, twin = folder / "quantized", folder / "twin"
    model.save_pretrained(twin)
    shutil.copytree(twin, quantized)
    plain, tensors = load_file(twin / "model.safetensors"), {}
    for name, tensor in plain.items():
        module, _, role = name.rpartition(".")
        if role == "weight" and chosen(module):
            own, expanded = pack(tensor)
            tensors |= {f"{module}.{role}": each for role, each in own.items()}
            plain[name] = expanded.to(tensor.dtype)
        else:
            tensors[name] = tensor
    save(plain, twin)
    save(tensors, quantized)
    edit_config(quantized, quantization_config=config)
    return quantized, twin


def save(tensors, folder):
    copies = {name: each.detach().contiguous().clone() for name, each in tensors.items()}
    save_file(copies, folder / "new.safetensors", {"format": "pt"})
    (folder / "new.safetensors").replace(folder / "model.safetensors")


def edit_config(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
