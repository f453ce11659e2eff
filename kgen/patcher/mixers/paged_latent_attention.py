"""Latent attention over pages of latents."""

import json
from typing import Any

import torch
import torch.nn.functional as F

from ..kernels import Launch, request
from ..paged_batch import PagedBatch
from .latent_attention import LatentAttention
from .paged import Pages
from .paged_kv import LONG_PROMPT, PagedKV


class Paged(PagedKV):
    base = LatentAttention

    def __init__(self, mixer: LatentAttention) -> None:
        super().__init__(mixer)
        self._width = max(mixer.head_dim, mixer.value_dim)
        sizes = {"heads": mixer.counts[0], "head_dim": self._width, "page_size": self.size}
        self._step = request(**json.loads(mixer.step), page_size=self.size)
        self._prefill = request("prefill_attention", **sizes)
        self.kernels = {self._step: "a step of many sequences", self._prefill: "their prefill"}

    def mix(self, launch: Launch, module: Any, qkv: Any, pages: Pages, batch: PagedBatch) -> Any:
        mixer, settings = self.mixer, self.mixer.settings(module)
        table, tables = batch.page_tables[self.paging(settings)], batch.tables[settings.positions]
        if batch.starts is None:
            held = (*(each[:, :, 0] for each in pages.tensors), table, batch.lengths, batch.rows)
            return launch(self._step, *qkv, *held, *tables, *mixer.step_operands(module))

        q, *entries = mixer.prepared(launch, module, qkv, *tables)
        self.store(pages, table, batch, *entries)
        if batch.prompt_length >= LONG_PROMPT:
            heads = (q, *mixer.expanded(launch, module, *entries))
            rows = (each.unflatten(0, (-1, batch.prompt_length)) for each in heads)
            return mixer.attend_in_torch(module, *rows)
        used, table = self._renumbered(table, batch)
        heads = (q, *mixer.expanded(launch, module, *(each[used] for each in pages.tensors)))
        padded = (F.pad(each, (0, self._width - each.shape[-1])) for each in heads)
        y = launch(self._prefill, *padded, table, batch.lengths, batch.starts, module.scaling)
        return y[..., : mixer.value_dim].flatten(1)

    def _renumbered(self, table: torch.Tensor, batch: PagedBatch) -> tuple[Any, Any]:
        """The pages that have the batch's tokens, and a table of their places among those."""
        counts, total = (
            -(-batch.lengths // self.size),
            int((-(-batch.host_lengths // self.size)).sum()),
        )
        rows, firsts = torch.repeat_interleave(counts, output_size=total), counts.cumsum(0) - counts
        used = table[rows, torch.arange(total, device=table.device) - firsts[rows]]
        return used, (firsts[:, None] + torch.arange(table.shape[1], device=table.device)).int()
