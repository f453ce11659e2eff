"""`transformers serve`, with each model patched as it is loaded. It takes the same arguments.

python serve.py HuggingFaceTB/SmolLM2-135M-Instruct --continuous-batching
"""

import sys
from typing import Any

import transformers
from transformers.cli.transformers import app

import kgen

load = transformers.PreTrainedModel.from_pretrained.__func__


def load_patched(kind: type, *arguments: Any, **keywords: Any) -> Any:
    model = load(kind, *arguments, **keywords)
    print(kgen.patch(model), flush=True)
    return model


# Outside the block below, since the server may load a model in a process of its own.
transformers.PreTrainedModel.from_pretrained = classmethod(load_patched)

if __name__ == "__main__":
    app(["serve", *sys.argv[1:]])
