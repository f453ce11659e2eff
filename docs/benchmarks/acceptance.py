"""The tokens that each check gains with real weights, in transformers and in kgen's loop.

TRITON_INTERPRET=1 python docs/benchmarks/acceptance.py

It times nothing, so it runs on a CPU, where each kernel's definition in torch
stands in for it. Both draft the same number of tokens each time, and decode greedily in float32.
"""

from types import SimpleNamespace
from unittest import mock

import torch
import transformers

from kgen.patcher.engine.speculation.length import DraftLength
from kgen.patcher.hf.context import Context
from kgen.patcher.hf.walk import Walk
from kgen.patcher.kernels import Found
from kgen.patcher.parts import table_of
from kgen.patcher.report import Patch
from kgen.runtime import features
from kgen.specs import spec

NAME = "HuggingFaceTB/SmolLM2-{}-Instruct"
DRAFTS, TOKENS = 4, 64
QUESTIONS = [
    "Explain in a few sentences why the sky is blue.",
    "Write a Python function that tells whether a number is prime.",
    "Give three tips for a good night's sleep.",
]
EDITS = [
    "Repeat this text, but replace Monday with Friday:\n\nThe library opens at nine on Monday. "
    "Visitors may borrow up to five books, and must return them within three weeks. On Monday "
    "evening, a reading group meets in the room on the second floor.",
    "Rename the variable total to result in this code:\n\ndef mean(values):\n    total = 0\n"
    "    for value in values:\n        total += value\n    return total / len(values)",
]


class Definitions:
    def find(self, family, **parameters):
        found = spec.parse({"family": family, **parameters})
        definition = found.family.harness(found.parameters).reference()

        def run(*arguments, **options):
            joined = (torch.cat(each) if isinstance(each, list) else each for each in arguments)
            return definition.run(*joined, **options)

        names = (each.name for each in found.family.signatures(found.parameters)[1:])
        others = {name: getattr(definition, name) for name in names if hasattr(definition, name)}
        return Found(found.name, run, SimpleNamespace(**others))


def load(size):
    return transformers.AutoModelForCausalLM.from_pretrained(NAME.format(size), dtype=torch.float32)


def in_transformers(model, prompts, way):
    forwards = []
    with model.register_forward_hook(lambda *_: forwards.append(None)):
        outputs = [model.generate(**prompt, **way) for prompt in prompts]
    return outputs, len(forwards)


def in_kgen(model, prompts, way):
    everything = features.everything(None)
    walk = Walk(model, Context(Definitions(), table_of(everything)), Patch(True), False, False)
    with mock.patch.object(DraftLength, "next", lambda _: DRAFTS), walk.run(everything) as patch:
        outputs = [model.generate(**prompt, **way) for prompt in prompts]
    return outputs, patch.checks.total()


def main():
    model, assistant = load("360M"), load("135M")
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME.format("360M"))
    model.generation_config.update(max_new_tokens=TOKENS, do_sample=False)
    assistant.generation_config.update(
        num_assistant_tokens=DRAFTS, assistant_confidence_threshold=0
    )
    for name, texts, way in (
        ("an assistant", QUESTIONS, {"assistant_model": assistant}),
        ("prompt lookup", EDITS, {"prompt_lookup_num_tokens": DRAFTS}),
    ):
        chats = ([{"role": "user", "content": text}] for text in texts)
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        prompts = [tokenizer.apply_chat_template(chat, **options) for chat in chats]
        (theirs, their_checks), (ours, our_checks) = (
            engine(model, prompts, way) for engine in (in_transformers, in_kgen)
        )
        assert all(map(torch.equal, ours, theirs))
        tokens = sum(o.shape[1] - p.input_ids.shape[1] for o, p in zip(ours, prompts, strict=True))
        print(f"{name}: {tokens} tokens in {our_checks} checks; transformers takes {their_checks}")


if __name__ == "__main__":
    main()
