"""A bound decoder's paged form, with its further kernels."""

import torch

from ... import rope
from ...engine import Snapshot
from ...engine.paged.autocast import CastDecoder
from ...engine.paged.runner import PagedDecoder
from ...errors import UnsupportedError
from ...kernels import Found
from .. import guard
from ..context import Context


class PagedKernels:
    """They are found when they are first needed, and a folder may have none."""

    def __init__(self, context: Context, drafts: bool = False) -> None:
        self._context, self._drafts = context, drafts
        self._paged: dict[tuple[torch.dtype, ...], tuple[PagedDecoder, dict[str, Found]]] = {}

    def snapshot(self, model: Snapshot) -> tuple[Snapshot, PagedDecoder] | str:
        """Or why pages cannot serve this model."""
        if (rotary := model.rotary) and (rope.has_state(rotary) or not guard.class_name(rotary)):
            return "no graph can hold its rotary embedding"
        dtypes = (model.dtype, model.like.dtype)
        if (found := self._paged.get(dtypes)) is None or found[0].source is not model.decoder:
            try:
                found = self._paged[dtypes] = self._bind(model)
            except UnsupportedError as reason:
                return str(reason)
        paged, kernels = found
        return model._replace(decoder=paged.decoder, kernels=model.kernels | kernels), paged

    def _bind(self, model: Snapshot) -> tuple[PagedDecoder, dict[str, Found]]:
        require, found = self._context.kernels.require, {}
        if model.dtype == model.like.dtype:
            paged = PagedDecoder(model.decoder)
        else:
            paged = CastDecoder(model.decoder, self._context.binder(model.module))
            for wanted in paged.norm_kernels:
                found[wanted] = require(wanted, dtype=model.like.dtype, out_dtype=model.dtype)
        uses = paged.kernels | (paged.draft_kernels if self._drafts else {})
        return paged, found | {wanted: require(wanted, dtype=model.dtype) for wanted in uses}
