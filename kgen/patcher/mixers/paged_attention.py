"""Attention over a paged KV cache."""

import json
from typing import Any

import torch.nn.functional as F

from ..kernels import Launch, request
from ..paged_batch import PagedBatch
from .attention import Attention
from .paged import Pages
from .paged_kv import LONG_PROMPT, PagedKV


class Paged(PagedKV):
    base = Attention

    def __init__(self, mixer: Attention) -> None:
        super().__init__(mixer)
        entry = json.loads(mixer.step)
        sizes = {
            name: entry[name]
            for name in ("heads", "kv_heads", "head_dim", "sinks")
            if name in entry
        }
        self._step = request(**entry, page_size=self.size, page_table=True)
        self._prefill = request("prefill_attention", **sizes, page_size=self.size)
        self.kernels = {self._step: "a step of many sequences"}
        self.kernels |= {self._prefill: "their prefill"} if mixer.has_state else {}
        self._check = request(**json.loads(self._step), drafts=True)
        self.draft_kernels = {self._check: "the check of drafts"} if mixer.has_state else {}
        self.checks_at_once = mixer.has_state

    def mix(self, launch: Launch, module: Any, qkv: Any, pages: Pages, batch: PagedBatch) -> Any:
        mixer, settings = self.mixer, self.mixer.settings(module)
        table, tables = batch.page_tables[self.paging(settings)], batch.tables[settings.positions]
        held, scoring = (*pages.tensors, table, batch.lengths), mixer.scoring(module)
        options = {"window": settings.window, "soft_cap": settings.soft_cap}
        if batch.starts is None:
            kernel, positions = self._step, batch.rows
            if batch.steps and self.checks_at_once:
                shape = (len(batch.steps), len(firsts := batch.steps[0]))
                kernel, qkv, positions = self._check, qkv.unflatten(0, shape), positions.view(shape)
                held = (*pages.tensors, table[: len(firsts)], firsts)
            turn = (positions, *tables, *mixer.weights(module))
            y = launch(kernel, qkv, *held, *turn, *scoring, **options)[0]
            return y.view(len(batch.lengths), -1)

        cos, sin, *scales = (each[None] for each in tables)
        q, k, v = mixer.prepared(launch, module, mixer.heads(qkv[None]), cos, sin)
        q = q * scales[0][..., None, None].to(q.dtype) if scales else q
        self.store(pages, table, batch, k[0], v[0])
        if (length := batch.prompt_length) >= LONG_PROMPT and mixer.suits_torch(settings, length):
            q, k, v = (each[0].unflatten(0, (-1, length)).transpose(1, 2) for each in (q, k, v))
            causal = {"is_causal": True, "scale": scoring[-1], "enable_gqa": True}
            y = F.scaled_dot_product_attention(q, k, v, **causal).transpose(1, 2).flatten(0, 1)
        else:
            y = launch(self._prefill, q[0], *held, batch.starts, *scoring, **options)
        return mixer.gated(y[None], qkv[None])[0].flatten(1)
