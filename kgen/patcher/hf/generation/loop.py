"""The loop over tokens. The GPU starts each step before the host has seen the token that it takes.

That one step is all that runs ahead. It starts after the criteria and ends before the processors,
as in transformers, so only a streamer could tell. It waits for any that is not transformers' own.
"""

from collections.abc import Callable
from typing import Any

import torch

from .callbacks import stock_name
from .sampler import Sampler
from .steps import Steps

_NEED_ONLY_THE_LAST_TOKEN = ("MaxLengthCriteria", "EosTokenCriteria")


def run(
    steps: Steps, sampler: Sampler, input_ids: Any, criteria: Any, config: Any, streamer: Any
) -> Any:
    on_host, on_device = type(criteria)(), type(criteria)()
    for criterion in criteria:  # a custom one may change the tokens that the next one sees
        is_simple = stock_name(criterion) in _NEED_ONLY_THE_LAST_TOKEN
        (on_host if is_simple and not steps.custom.criterion else on_device).append(criterion)
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    finished, padded = torch.zeros(len(input_ids), dtype=torch.bool, device="cpu"), None
    pad: Any = None if (token := config._pad_token_tensor) is None else token.to(input_ids.device)
    stream, ahead = torch.cuda.Stream(input_ids.device) if input_ids.is_cuda else None, None

    try:
        logits = steps.first(input_ids, config)
        while True:
            tokens = sampler.choose(input_ids, logits)
            if padded is not None:
                tokens = torch.where(padded, pad, tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=1)
            verdicts = [on_device(input_ids, sampler.scores)] if on_device else []
            read = _reader(stream, [tokens, *verdicts])
            ahead = steps.ahead(input_ids)

            seen, *verdicts = read()
            if -1 in seen.tolist():
                raise RuntimeError("cannot draw a token from logits that are NaN or infinite")
            ended = on_host(seen[:, None].expand(input_ids.shape), None)
            ended |= verdicts[0] if verdicts else False
            if streamer is not None:
                streamer.put(seen)
            if (ended & ~finished).any():
                finished |= ended
                if finished.all():
                    break
                pads |= steps.drop(finished)
                padded = finished.to(input_ids.device, copy=True) if pads else None
            logits, ahead = steps.next(input_ids) if ahead is None else ahead, None
    finally:
        steps.finish(config.return_dict_in_generate, undone=ahead is not None)
    if streamer is not None:
        streamer.end()
    return input_ids


def _reader(stream: torch.cuda.Stream | None, tensors: list[torch.Tensor]) -> Callable[[], Any]:
    """Gives the tensors on the host, and waits for nothing that is queued after this call."""
    if stream is None:
        return lambda: tensors
    stream.wait_stream(torch.cuda.current_stream(stream.device))

    def read() -> list[torch.Tensor]:
        with torch.cuda.stream(stream):
            return [tensor.cpu() for tensor in tensors]

    return read
