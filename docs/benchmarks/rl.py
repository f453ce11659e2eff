"""A step of TRL's GRPO with its defaults, its rollouts' error, and a LoRA's cost. Random weights.

python docs/benchmarks/rl.py grpo [--patched]
python docs/benchmarks/rl.py distance [--rows 16 --tokens 32]
python docs/benchmarks/rl.py lora
"""

import statistics
import tempfile
import time
from pathlib import Path

import click
import torch

import kgen
from kgen.bench import generation
from kgen.planner import building, config

MODELS = Path(__file__).parent / "models"
COMPLETIONS, PROMPT_TOKENS = 64, 100


@click.group()
def main():
    pass


@main.command()
@click.option("--patched", is_flag=True)
@click.option("--tokens", default=512, help="The most in a completion.")
def grpo(patched, tokens):
    """In a process of its own for each form, since the peak of memory is the process's."""
    import datasets
    import transformers
    import trl
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    # cuDNN's attention builds a plan for each new length, which would swamp an unpatched step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    model = building.build(config.read(str(MODELS / "qwen3-0.6b.json"), "float32"), "cuda")
    words = Tokenizer(models.WordLevel({str(n): n for n in range(model.config.vocab_size)}, "2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "0", "eos_token": "1", "split_special_tokens": True}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)
    rows = torch.randint(2, 9000, (64, PROMPT_TOKENS)).tolist()
    prompts = [" ".join(map(str, row[number:])) for number, row in enumerate(rows)]
    table = datasets.table.InMemoryTable.from_pydict({"prompt": prompts})
    patch, times = kgen.patch(model, training=True) if patched else None, []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            torch.cuda.synchronize()
            times.append(time.perf_counter())
            if len(times) == 1:  # a first step of short completions has compiled the kernels
                trainer.generation_config.max_new_tokens = tokens
                torch.cuda.reset_peak_memory_stats()

    def reward(completions, **_):
        return [float(len(text) % 7) for text in completions]

    with tempfile.TemporaryDirectory() as folder:
        steps = {"max_steps": 3 if patched else 2, "gradient_accumulation_steps": COMPLETIONS // 8}
        settings = trl.GRPOConfig(folder, max_completion_length=8, save_strategy="no", **steps)
        data = datasets.Dataset(table, fingerprint="random prompts")
        options = {"processing_class": tokenizer, "callbacks": [Clock()]}
        trainer = trl.GRPOTrainer(model, reward, settings, data, **options)
        trainer.train()
    peak = torch.cuda.max_memory_allocated() / 2**30
    print(f"a step: {times[-1] - times[-2]:.2f} s, {peak:.2f} GiB at its peak")
    print(f"fallbacks: {dict(patch.fallbacks)}" if patch else "not patched")


@main.command()
@click.option("--rows", default=16)
@click.option("--tokens", default=32, help="In each completion.")
@torch.no_grad()
def distance(rows, tokens):
    """The RMS difference between a rollout's log-probabilities and the trainer's forward's.

    Each token counts by its chance of being sampled. It also runs with TRITON_INTERPRET=1.
    """
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = building.build(config.read(str(MODELS / "qwen3-0.6b.json"), "float32"), device)
    prompts = torch.randint(2, 9000, (rows, PROMPT_TOKENS), device=device)

    @torch.autocast(device, torch.bfloat16)
    def measure():
        scores = []
        note = [lambda _, logits: scores.append(logits.log_softmax(-1)) or logits]
        options = {"max_new_tokens": tokens, "do_sample": True, "top_k": 0, "eos_token_id": None}
        ids = model.eval().generate(prompts, logits_processor=note, **options)
        forward = model(ids, logits_to_keep=tokens + 1).logits[:, :-1].float().log_softmax(-1)
        rollout = torch.stack(scores, 1)
        return (rollout.exp() * (rollout - forward).square()).sum(-1).mean().sqrt().item()

    print(f"transformers: {measure():.5f}")
    patch = kgen.patch(model, training=True)
    print(f"patched: {measure():.5f}, with fallbacks: {dict(patch.fallbacks)}")


@main.command()
@torch.no_grad()
def lora():
    """Llama 8B's step after 1,024 tokens, with adapters of rank 16 on every projection."""
    import peft

    def step_ms(batch):
        prompt = torch.randint(1, 9000, (batch, 1024), device="cuda")
        clock, _ = generation.open_step(generation.snapshot_of(model), prompt)
        return statistics.median(clock() for _ in range(3)) / 1e3

    model = building.build(config.read(str(MODELS / "llama-8b.json")), "cuda")
    plain = {batch: step_ms(batch) for batch in (1, 64)}
    peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for batch, before in plain.items():
        after = step_ms(batch)
        print(f"batch {batch}: {before:.2f} ms, and {after:.2f} with LoRA ({after / before:.3f})")


if __name__ == "__main__":
    main()
