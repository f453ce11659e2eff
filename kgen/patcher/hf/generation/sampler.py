"""From logits to tokens, with as many of transformers' logits processors in the kernel as fit."""

import math
from typing import Any

import torch

from ...engine.graphs import CAPTURE_LOCK
from ...kernels import Found
from ...report import Patch
from .callbacks import stock_name

# In the order in which both transformers and the kernel apply them, each with its setting.
_FILTERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}
_MINIMUM_LENGTHS = ("MinLengthLogitsProcessor", "MinNewTokensLengthLogitsProcessor")
_Kept = tuple[torch.Tensor, ...] | None


class Sampler:
    def __init__(self, patch: Patch, kernel: Found, processors: Any, config: Any) -> None:
        self._patch, self._kernel, self._samples = patch, kernel, config.do_sample
        returns = config.return_dict_in_generate
        self.scores: _Kept = () if returns and config.output_scores else None
        self.logits: _Kept = () if returns and config.output_logits else None
        self._processors, self._filters = type(processors)(processors), dict[str, Any]()
        self._bans: list[tuple[Any, list[int]]] = []  # minimum lengths, and the tokens they ban
        if self.scores is None:
            self._take_over_filters()
        bans_only = all(stock_name(each) in _MINIMUM_LENGTHS for each in self._processors)
        if self.scores is None and self.logits is None and bans_only:
            self._bans = [(p, p.eos_token_id.flatten().tolist()) for p in self._processors]
            self._processors.clear()
        self._banned: dict[int, torch.Tensor] = {}

    def choose(self, input_ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """It may write into `logits`."""
        if self._processors or self.scores is not None or self.logits is not None:
            shape, raw = logits.shape, logits.to(torch.float32, copy=True)
            self.keep(raw, logits := self._processors(input_ids, raw))
            if logits.shape != shape or logits.dtype != torch.float32:
                return self._choose_in_torch(input_ids, logits)
        self._ban(logits, input_ids.shape[1])

        self._patch.count_call(self._kernel.name)
        if self._samples:
            with CAPTURE_LOCK:
                noise = self._noise(logits)
            # A callback may have changed one since the last step.
            settings = {name: getattr(each, name) for name, each in self._filters.items()}
            tokens: torch.Tensor = self._kernel.run(logits, noise, **settings)
        else:
            tokens = self._kernel.module.greedy(logits)  # type: ignore[union-attr]
        return tokens

    def keep(self, logits: torch.Tensor, scores: torch.Tensor) -> None:
        self.logits = None if self.logits is None else (*self.logits, logits)
        self.scores = None if self.scores is None else (*self.scores, scores)

    def _noise(self, logits: torch.Tensor) -> torch.Tensor:
        """As torch.multinomial draws it."""
        return logits.new_empty(logits.shape, dtype=torch.float32).exponential_()

    def _choose_in_torch(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """From scores that a processor has given another size or dtype than the kernel takes."""
        if not self._samples:
            return scores.argmax(-1)
        for each in reversed(self._filters.values()):
            scores = each(input_ids, scores)
        with CAPTURE_LOCK:
            return torch.multinomial(scores.softmax(-1), 1).squeeze(1)

    def _take_over_filters(self) -> None:
        for name, setting in reversed(_FILTERS.items()) if self._samples else ():
            last: Any = self._processors[-1] if self._processors else None
            keeps_one = getattr(last, "min_tokens_to_keep", 1) == 1
            removes = getattr(last, "filter_value", -math.inf) == -math.inf
            if stock_name(last) == name and keeps_one and removes:
                self._filters[setting] = self._processors.pop()

    def _ban(self, logits: torch.Tensor, length: int) -> None:
        """A minimum length takes one small launch here, and a dozen over whole rows otherwise."""
        if tokens := sorted(
            {t for p, ends in self._bans if length < shortest_length(p) for t in ends}
        ):
            if len(tokens) not in self._banned:
                real = [token for token in tokens if 0 <= token < logits.shape[1]]
                self._banned[len(tokens)] = torch.tensor(real, dtype=torch.int64).to(logits.device)
            logits.index_fill_(1, self._banned[len(tokens)], -math.inf)


def shortest_length(processor: Any) -> int:
    """The length before which it bans EOS."""
    if hasattr(processor, "min_new_tokens"):
        return int(processor.prompt_length_to_skip + processor.min_new_tokens)
    return int(processor.min_length)
