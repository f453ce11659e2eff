"""Whatever worked on a model before `kgen.patch` gives the same after it. Fallbacks are counted."""

import copy
import functools
import gc
import inspect
import io
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from support import edit
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import kgen as library

pytestmark = pytest.mark.usefixtures("no_gradients")


def logits(model):
    return model(torch.tensor([[5, 9, 2]], device=model.device), use_cache=False).logits


def layer_of(model):
    return model.model.layers[0]


@pytest.fixture
def model(tiny_model):
    return tiny_model(num_hidden_layers=1)


@pytest.fixture
def x(device):
    return torch.randn(3, 64, device=device, generator=torch.Generator(device).manual_seed(1))


@pytest.fixture
def same(model):
    """Runs `use(model)` on a plain model and on a patched one, and returns the patch."""

    def compare(use, tolerance=1e-4):
        plain = copy.deepcopy(model)
        patch = library.patch(model)
        torch.testing.assert_close(use(model), use(plain), rtol=tolerance, atol=tolerance)
        return patch

    return compare


def wrap_forward(module):
    inner = module.forward
    module.forward = lambda x: 3 * inner(x)


def give_a_bias(linear):
    linear.bias = nn.Parameter(torch.ones_like(linear.weight[:, 0]))


CHANGES = {
    "forward": lambda layer: wrap_forward(layer.mlp.up_proj),
    "another forward": lambda layer: wrap_forward(layer.self_attn.k_proj),
    "hook": lambda layer: layer.mlp.act_fn.register_forward_hook(lambda m, i, o: o + 1),
    "a hook": lambda layer: layer.self_attn.v_proj.register_forward_pre_hook(lambda m, i: i[0] + 1),
    "variance_epsilon": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
    "was changed": lambda layer: setattr(layer.post_attention_layernorm, "variance_epsilon", 0.5),
    "bias": lambda layer: give_a_bias(layer.self_attn.o_proj),
    "bias was added": lambda layer: give_a_bias(layer.mlp.gate_proj),
    "replaced": lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
    "was replaced": lambda layer: nn.utils.parametrizations.weight_norm(layer.mlp.down_proj),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_after_patching_takes_the_original_path(reason, same):
    def use(model):
        CHANGES[reason](layer_of(model))
        return logits(model)

    (found,) = same(use).fallbacks
    assert reason in found


@pytest.mark.parametrize("path", ["mlp", "input_layernorm", "mlp.act_fn", "mlp.up_proj"])
@pytest.mark.parametrize("first", [True, False])
def test_a_forward_replaced_on_the_class_runs(path, first, model, monkeypatch):
    kind = type(layer_of(model).get_submodule(path))
    stock, plain = kind.forward, copy.deepcopy(model)
    patch = None if first else library.patch(model)
    monkeypatch.setattr(kind, "forward", functools.wraps(stock)(lambda m, x: stock(m, x) / 2 + 0.1))
    patch = patch or library.patch(model)
    torch.testing.assert_close(logits(model), logits(plain), rtol=1e-4, atol=1e-4)
    assert f"{kind.__name__}.forward was replaced" in [*patch.left.values(), *patch.fallbacks]


def test_a_global_hook_sees_every_module(same):
    def use(model):
        seen = []
        with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
            logits(model)
        return torch.tensor([index for index, each in enumerate(model.modules()) if each in seen])

    assert not same(use).calls


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.flip(0)))).tangent


needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


@pytest.mark.parametrize(
    "transform",
    [
        tangent,
        lambda function, x: torch.func.jvp(function, (x,), (x.flip(0),))[1],
        lambda function, x: torch.vmap(function)(x),
        pytest.param(
            lambda function, x: torch.jit.trace(function, x, check_trace=False)(x.flip(0)),
            marks=needs_torchscript,
        ),
        lambda function, x: make_fx(function)(x)(x.flip(0)),
    ],
    ids=["forward AD", "jvp", "vmap", "jit.trace", "make_fx"],
)
def test_a_transform_sees_torchs_own_operations(transform, same, x):
    patch = same(lambda model: transform(layer_of(model).mlp, x))
    assert not patch.calls


def test_a_symbolic_trace_runs(same, x):
    same(lambda model: torch.fx.symbolic_trace(layer_of(model).mlp)(x))


@needs_torchscript
def test_torchscript_compiles_the_original(x, device):
    model = nn.Sequential(nn.Linear(64, 8), nn.LayerNorm(8)).to(device)
    expected = model(x)
    library.patch(model)
    assert torch.equal(torch.jit.script(model)(x), expected)


def test_weights_that_torchao_quantized_never_reach_a_kernel(same):
    quantization = pytest.importorskip("torchao.quantization")

    def use(model):
        quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
        return logits(model)

    assert not any("gemm" in kernel for kernel in same(use).calls)


def test_a_lora_counts_before_and_after_it_is_merged(same):
    peft = pytest.importorskip("peft")

    def use(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(target_modules=["k_proj", "up_proj"], init_lora_weights=False)
        adapted = peft.get_peft_model(model, config)
        return logits(adapted), logits(adapted.merge_and_unload())

    same(use)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, lambda module: module._replicate_for_data_parallel()],
    ids=["copy", "replica"],
)
def test_a_shallow_copy_uses_its_own_weights(duplicate, same, x):
    def use(model):
        twin = duplicate(model.lm_head)
        twin._parameters = {"weight": 2 * model.lm_head.weight, "bias": None}
        return twin(x)

    same(use)


def test_a_pickled_model_is_a_plain_one(model):
    library.patch(model)
    buffer = io.BytesIO()
    torch.save(model, buffer)
    assert b"kgen" not in buffer.getvalue()
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    torch.testing.assert_close(logits(loaded), logits(model), rtol=1e-4, atol=1e-4)


def test_a_deep_copy_and_assigned_weights_take_the_kernels_and_are_counted(model):
    patch, other = library.patch(model), copy.deepcopy(model)
    logits(model)
    once = patch.calls.total()
    other.load_state_dict({k: 0.9 * v for k, v in other.state_dict().items()}, assign=True)
    patched = logits(other)
    assert once == 7 and (patch.calls.total(), patch.fallbacks) == (2 * once, {})
    patch.undo()
    torch.testing.assert_close(patched, logits(other), rtol=1e-4, atol=1e-4)
    assert patch.calls.total() == 2 * once


def test_strict_raises_in_place_of_a_fallback(model):
    patch = library.patch(model, strict=True)
    logits(model)
    with torch.enable_grad(), pytest.raises(library.KgenError, match="gradients are needed"):
        logits(model)
    assert "1 since gradients are needed" in str(patch)


def test_del_frees_the_weights_at_once(tiny_model):
    model = tiny_model()
    patch = library.patch(model)
    logits(model)
    gc.collect()
    gc.disable()
    try:
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()
    patch.undo()


def test_a_forward_outlives_its_module_and_keeps_its_signature(x, device):
    linear = nn.Linear(64, 8, device=device)
    expected, signature = linear(x), inspect.signature(linear.forward)
    library.patch(linear)
    forward = linear.forward
    del linear
    torch.testing.assert_close(forward(x), expected)
    assert inspect.signature(forward) == signature


@pytest.mark.parametrize("kind", ["qwen3", "gemma3_text"])
def test_autocast_with_float32_norms(kind, tiny_model, device):
    model = tiny_model(kind, torch.bfloat16, num_hidden_layers=1)
    truth = logits(copy.deepcopy(model).float())
    for name, module in model.named_modules():
        if name.endswith("norm"):
            module.float()
    with torch.autocast(device, torch.bfloat16):
        own = logits(model)
        patch = library.patch(model)
        got = logits(model)
    assert got.dtype == own.dtype and (got - truth).norm() < 2 * (own - truth).norm()
    assert sum(count for kernel, count in patch.calls.items() if "gemm" in kernel) == 5


def test_sizes_come_from_the_weights(model, x):
    mlp = layer_of(model).mlp
    for linear, axis in ((mlp.gate_proj, 0), (mlp.up_proj, 0), (mlp.down_proj, 1)):
        linear.weight = nn.Parameter(linear.weight.chunk(2, axis)[1])
    expected = mlp(x)
    patch = library.patch(mlp, strict=True)
    torch.testing.assert_close(mlp(x), expected, rtol=1e-4, atol=1e-4)
    assert list(patch.calls) == ["gemm_n160_k64_fp32_silu_mul", "gemm_n64_k80_fp32"]


@pytest.mark.parametrize("bias", [True, False])
def test_layer_norm(bias, x, device):
    norm = nn.LayerNorm(64, eps=0.1, bias=bias, device=device)
    for parameter in norm.parameters():
        parameter.normal_()
    expected = norm(x)
    patch = library.patch(norm)
    torch.testing.assert_close(norm(x), expected)
    assert patch.calls.total() == 1


def test_a_wrong_input_gets_torchs_own_error(model, x):
    library.patch(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model.lm_head(x[:, 1:])


@pytest.mark.parametrize("dynamic", [False, True])
def test_fusions_survive_torch_compile(dynamic, model):
    expected, graphs = logits(model), []
    library.patch(model, strict=True)
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=backend)
    for _ in range(2):
        torch.testing.assert_close(logits(compiled), expected, rtol=1e-4, atol=1e-4)
    (graph,) = graphs
    steps = [str(node.target) for node in graph.graph.nodes]
    kernels = [step.removeprefix("kgen.").split("_run")[0] for step in steps if "kgen." in step]
    assert kernels == ["gemm", "rope", "gemm", "gemm", "gemm", "rmsnorm", "gemm"]
    assert not any("linear" in step or "silu" in step for step in steps)


LOAD = """
import importlib, pathlib, sys, torch
if sys.argv[1] == "cpu":
    from kgen.runtime import interpreter
    interpreter.mend()
for path in pathlib.Path("generated").glob("*.py"):
    importlib.import_module(f"generated.{path.stem}")
x, expected = torch.load("example.pt")
with torch.no_grad():
    torch.testing.assert_close(torch.export.load("mlp.pt2").module()(x), expected)
"""


@pytest.mark.parametrize("folder", ["generated", None])
def test_an_exported_program_loads_beside_the_generated_files(folder, model, x, kgen, device):
    model.config.save_pretrained("model")
    kgen("init", "--model", "model", "--fallbacks")
    if folder is None:  # the JIT's files are the standalone ones
        edit(Path("kgen.toml"), "patcher = true", "")
    kgen("render")
    mlp = layer_of(model).mlp
    library.patch(mlp, folder, strict=True)
    program = torch.export.export(mlp, (x,))
    assert str(program.graph).count("kgen.gemm") == 2
    torch.export.save(program, "mlp.pt2")
    torch.save((x.flip(0), mlp(x.flip(0))), "example.pt")
    subprocess.run([sys.executable, "-c", LOAD, device], cwd=Path.cwd(), check=True)
