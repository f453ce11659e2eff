"""What guesses the next tokens. A wrong guess costs time, and never changes the output."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from ...kernels import Launch
from .. import Snapshot
from .model import PagedModel
from .workspace import Workspace

Choose = Callable[[torch.Tensor, int], torch.Tensor]  # from the logits of one draft, and its index


class Drafter:
    """It serves one call. `lengths` count each row's known tokens, and are negative once it ends.

    The last known token has not been through the target yet.
    """

    key: object  # all that its graphs rely on
    most: int  # drafts in a round
    model: Snapshot | None = None  # with one, it chooses from logits
    reads_prompt = False  # it needs the target's hidden state of each token there
    lags = False  # rounds without drafts leave it behind, until `catch_up`
    longest_pause = 2**30  # the most such rounds that it can catch up on

    def open(self, workspace: Workspace, target: PagedModel, lengths: Any) -> None:
        """For prompts of these lengths."""

    def read(self, tokens: Any, starts: Any, ends: Any, hidden: Any, calls: Counter[str]) -> None:
        """A chunk of the prompts, which has just been through the target."""

    def catch_up(self, tokens: Any, starts: Any, ends: Any, calls: Counter[str]) -> None:
        """The rows had these lengths after the last round with drafts, and have those now."""

    def reserve(self, starts: Any, ends: Any, count: int) -> None:
        """The next round begins at no length below `starts`, and ends at none above `ends`."""

    def draft(self, launch: Launch, tokens: Any, lengths: Any, count: int, choose: Choose) -> Any:
        """`[count, rows]` tokens, in a graph."""
        raise NotImplementedError

    def follow(self, launch: Launch, hidden: Any, chosen: Any, lengths: Any, accepted: Any) -> None:
        """After a check, with the target's hidden state and its token at each position."""


class Lookup(Drafter):
    """What followed the longest n-gram that ends the row, where that first occurred."""

    def __init__(self, most: int, longest: int) -> None:
        self.most, self._longest, self.key = most, longest, ("lookup", longest)

    def draft(self, launch: Launch, tokens: Any, lengths: Any, count: int, choose: Choose) -> Any:
        width = tokens.shape[1]
        starts = torch.arange(width, device=tokens.device)  # of a draft
        ngram = last_tokens(tokens, lengths, self._longest).flip(0)
        matches, ranks = starts < lengths[:, None], -starts
        for back, token in enumerate(ngram, 1):
            matches = matches & (tokens.roll(back, 1) == token[:, None]) & (starts >= back)
            ranks = ranks + matches * width
        first = ranks.argmax(1, keepdim=True)
        # A draft that runs into the row's end repeats itself, as the text would.
        period = (lengths[:, None] - first).clamp_(min=1)
        return tokens.gather(1, first + starts[:count] % period).T


def last_tokens(tokens: torch.Tensor, lengths: torch.Tensor, count: int) -> torch.Tensor:
    """As `[count, rows]`."""
    back = -1 if count == 1 else torch.arange(-count, 0, device=tokens.device)[:, None]
    return tokens.T.gather(0, (lengths[None] + back).clamp_(min=0))
