"""How many tokens to draft: as many as give the most tokens for the time that a round takes.

Times are estimated from bytes and never measured, so that a seed gives the same tokens each time.
"""

import math
import operator
from itertools import accumulate

from ...paged_batch import WHOLE
from .. import Snapshot
from .drafter import Drafter
from .model import PagedModel

# The bytes that a GPU could read in the time of a layer's launches, and of one more.
_LAYER_BYTES, _LAUNCH_BYTES = 2**25, 2**23
_CHECK_SHARE = 1 / 16  # of a step: the loss of products for several rows against those for one
_ROW_SHARE = 1 / 256  # and the cost of one more row
_RETRY_SHARE = 0.01  # of the time, which may go to finding out whether drafts pay again
_CATCHING_UP = 4  # drafts that take as long as a short prefill, which the host slows down
_MEMORY = 0.95  # the weight that earlier rounds keep
_PRIOR = (2.0, 3.0)  # accepted and tried first drafts
_DOUBT = (0.0, 0.5)  # after a pause
_COUNTS = (1, 2, 3, 4, 5, 7, 10)  # each has a graph of its own


class DraftLength:
    """It keeps each position's chance of being accepted, if the drafts before it were."""

    def __init__(self, target: PagedModel, drafter: Drafter, rows: int) -> None:
        step, layers = _bytes(target.model, rows), len(target.model.decoder.layers)
        draft = _bytes(drafter.model, rows) / step if drafter.model else 0.0
        launch = _LAUNCH_BYTES / step
        in_turn = launch * sum(paging.size == WHOLE for paging in target.memory.pagings)
        self._costs = {0: 1.0}  # in steps, by the number of drafts
        for count in sorted({min(each, drafter.most) for each in (*_COUNTS, drafter.most)}):
            check = _bytes(target.model, rows * (count + 1)) / step + launch * layers + _CHECK_SHARE
            self._costs[count] = check + count * (draft + in_turn + rows * _ROW_SHARE)
        retry = self._costs[1] - 1 + _CATCHING_UP * draft * drafter.lags
        pause = min(math.ceil(retry / _RETRY_SHARE), drafter.longest_pause)
        self._pause = pause if self._best([1.0] * drafter.most) else math.inf
        self._most, self._idle = drafter.most, 0
        self._restart(*_PRIOR)

    def next(self) -> int:
        """Where few drafts have got to a position, its chance is near that of the one before."""
        chances = [self._accepted[0] / self._tried[0]]
        for accepted, tried in zip(self._accepted[1:], self._tried[1:], strict=True):
            chances.append((accepted + chances[-1]) / (tried + 1))
        return self._best(chances) or int(self._idle >= self._pause)

    def begin(self, count: int) -> None:
        if count and self._idle >= self._pause:  # what it knew is out of date
            self._restart(*_DOUBT)
        self._idle = 0 if count else self._idle + 1

    def record(self, count: int, accepted: list[int]) -> None:
        """`accepted` has a number for each row that ran."""
        for index in range(self._most if count and accepted else 0):
            tried = sum(each >= index for each in accepted) * (index < count) / len(accepted)
            held = sum(each > index for each in accepted) / len(accepted)
            self._tried[index] = self._tried[index] * _MEMORY + tried
            self._accepted[index] = self._accepted[index] * _MEMORY + held

    def _restart(self, accepted: float, tried: float) -> None:
        later = [0.0] * (self._most - 1)
        self._accepted, self._tried = [accepted, *later], [tried, *later]

    def _best(self, chances: list[float]) -> int:
        tokens = [*accumulate(accumulate(chances, operator.mul, initial=1.0))]
        return max(self._costs, key=lambda count: tokens[count] / self._costs[count])


def _bytes(model: Snapshot, tokens: int) -> float:
    """More tokens choose more experts. The embedding's are not read."""
    layers = [*zip(model.decoder.layers, model.backbone.layers, strict=True)]
    idle = sum(layer.idle_bytes(module, tokens) for layer, module in layers)
    weights = sum(weight.nbytes for weight in model.weights) - model.embedding.weight.nbytes
    return float(weights - idle + len(layers) * _LAYER_BYTES)
