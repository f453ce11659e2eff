"""GRPO with TRL's defaults, whose rollouts and training steps both take kgen's kernels.

python grpo.py HuggingFaceTB/SmolLM2-135M-Instruct [--lora]
"""

import sys
from typing import Any

import datasets
import peft
import transformers
import trl

import kgen


def is_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    return [float(wanted in text) for text, wanted in zip(completions, answer, strict=True)]


def train(name: str, lora: bool, **options: Any) -> kgen.Patch:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    if lora:
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    patch = kgen.patch(model, training=True)

    pairs = [(a, b) for a in range(2, 30) for b in range(2, 30)]
    sums = {"prompt": [f"{a} + {b} =" for a, b in pairs], "answer": [str(a + b) for a, b in pairs]}
    data = datasets.Dataset(datasets.table.InMemoryTable.from_pydict(sums), fingerprint="sums")
    tokenizer, settings = (
        transformers.AutoTokenizer.from_pretrained(name),
        trl.GRPOConfig(**options),
    )
    trl.GRPOTrainer(model, is_right, settings, data, processing_class=tokenizer).train()
    return patch


if __name__ == "__main__":
    print(train(sys.argv[1], "--lora" in sys.argv, max_steps=10, max_completion_length=32))
