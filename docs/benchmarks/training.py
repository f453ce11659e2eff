"""Prints the language models' figures of docs/training.md. It needs `pip install liger-kernel`.

    python docs/benchmarks/training.py [FIGURE ...]

A time is of a forward and a backward pass, eager, from an idle GPU and in a loop. Memory is the
peak above the inputs and weights.
"""

import copy
import json
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import torch
import torch.nn.functional as F
from training_tools import DEVICE, compare, compare_curves, gradients

import kgen

LLAMA_1B = json.loads((Path(__file__).parent / "models/llama-1b.json").read_text())
SMALL_QWEN = {
    "model_type": "qwen3",
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "tie_word_embeddings": True,
}


def random(*shape, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).bfloat16().requires_grad_()


def build(keys, dtype):
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**keys, use_cache=False)
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).train()


def rmsnorm(rows=65_536, width=4096):
    from liger_kernel.transformers.functional import liger_rms_norm

    x, weight, incoming = random(rows, width), random(width), random(rows, width).detach()
    runs = {
        "torch": lambda: F.rms_norm(x, (width,), weight, 1e-6),
        "kgen": partial(
            kgen.jit("rmsnorm", hidden_size=width, eps=1e-6, backward=True).run, x, weight
        ),
        "Liger": lambda: liger_rms_norm(x, weight, 1e-6),
    }
    # Each has an incoming gradient of its own, since Liger overwrites it.
    steps = {n: partial(gradients, run, (x, weight), incoming.clone()) for n, run in runs.items()}
    compare(f"RMSNorm, {rows} x {width}", steps, rounds=31)


def loss(tokens=8192, hidden=2048, vocabulary=128_256):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    x, weight = random(tokens, hidden), random(vocabulary, hidden, scale=0.02)
    labels = torch.randint(vocabulary, (tokens,), device=DEVICE)
    ours = partial(kgen.jit, "linear_cross_entropy", hidden_size=hidden, vocab_size=vocabulary)
    runs = {
        "torch": lambda: F.cross_entropy(F.linear(x, weight).float(), labels),
        "kgen": partial(ours().run, x, weight, labels),
        "kgen, by tokens": partial(ours(chunks="tokens").run, x, weight, labels),
        "Liger": partial(LigerFusedLinearCrossEntropyLoss(), weight, x, labels),
    }
    steps = {name: partial(gradients, run, (x, weight)) for name, run in runs.items()}
    compare(f"The loss, {tokens} x {hidden} x {vocabulary}", steps, rounds=9)


def llama(keys=LLAMA_1B, shape=(4, 2048)):
    from liger_kernel.transformers import apply_liger_kernel_to_llama, liger_rotary_pos_emb
    from transformers.models.llama import modeling_llama

    plain = build(keys, torch.bfloat16)
    ours, theirs = copy.deepcopy(plain), copy.deepcopy(plain)
    kgen.patch(ours, training=True, strict=True)
    with mock.patch.dict(vars(modeling_llama)):  # or it would change the other two as well
        apply_liger_kernel_to_llama(model=theirs)
    ids = torch.randint(keys["vocab_size"], shape, device=DEVICE)

    def step(model):
        return gradients(lambda: model(ids, labels=ids).loss, list(model.parameters()))

    def ligers_step():
        with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb):
            return step(theirs)

    steps = {"torch": partial(step, plain), "kgen": partial(step, ours), "Liger": ligers_step}
    compare(f"Llama 3.2 1B, {shape[0]} x {shape[1]} tokens", steps, rounds=7)


def curves(autocast, steps=200, shape=(8, 256)):
    """A small Qwen3 learns the bytes of Python's reference manual."""
    text = torch.tensor(list("".join(topics.values()).encode()), device=DEVICE)

    def loss_of(model, generator):
        starts = torch.randint(len(text) - shape[1], shape[:1], generator=generator)
        ids = text.unfold(0, shape[1], 1)[starts.to(DEVICE)]
        return model(ids, labels=ids).loss

    compare_curves("A small Qwen3", build(SMALL_QWEN, torch.float32), loss_of, autocast, steps)


FIGURES = {
    "rmsnorm": rmsnorm,
    "loss": loss,
    "llama": llama,
    "curves": partial(curves, autocast=False),
    "curves_autocast": partial(curves, autocast=True),
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(FIGURES):
        sys.exit(f"no figure {', '.join(unknown)}; there are {', '.join(FIGURES)}")
    for figure in sys.argv[1:] or FIGURES:
        FIGURES[figure]()
