"""The docs' script runs `transformers serve` itself, on this machine's loopback address."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import pytest
from generating import GREEDY
from support import ROOT

openai = pytest.importorskip("openai")

# The model may be in another process, so its kernels' names come back in a file.
LOGGED = """
import collections, kgen

class Calls(collections.Counter):
    def update(self, names=None):
        with open("calls", "a") as log:
            print(*names or (), file=log)

def logged(model, patch=kgen.patch):
    (result := patch(model, strict=True)).calls = Calls()
    return result

kgen.patch = logged
"""
BATCHING = ["--continuous-batching", "--cb-num-blocks=4", "--cb-max-batch-tokens=32"]


@contextmanager
def serving(folder, *options):
    (folder / "logged.py").write_text(LOGGED + (ROOT / "docs/examples/serve.py").read_text())
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    command = [sys.executable, "logged.py", "model", "--host=127.0.0.1", f"--port={port}", *options]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as server:
        try:
            for _ in range(3000):
                assert server.poll() is None
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "options", [pytest.param([], marks=pytest.mark.slow), BATCHING], ids=["generate", "batching"]
)
def test_the_server_answers_with_the_kernels(options, tiny_model, tokenizer, tmp_path, device):
    model, prompt = tiny_model(num_hidden_layers=1), "Why?"
    tokenizer.chat_template = "{{ messages[0].content }}"
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "model")
    ids = tokenizer(prompt, return_tensors="pt").input_ids.to(device)
    expected = tokenizer.decode(model.generate(ids, **GREEDY)[0, len(prompt) :])
    chat, settings = [{"role": "user", "content": prompt}], {"max_tokens": 4, "temperature": 0}

    with serving(tmp_path, f"--device={device}", *options) as client:
        ask = partial(client.chat.completions.create, model="model", messages=chat, **settings)
        whole = ask().choices[0].message.content
        pieces = [each.delta.content or "" for chunk in ask(stream=True) for each in chunk.choices]
    assert whole == "".join(pieces) == expected
    calls = (tmp_path / "calls").read_text()
    assert "decode_attention" in calls and ("page_table" in calls) == bool(options)
