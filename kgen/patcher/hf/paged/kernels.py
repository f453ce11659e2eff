"""A bound decoder's paged form, with its further kernels."""

from ... import rope
from ...engine import Snapshot
from ...engine.paged.runner import PagedDecoder
from ...errors import UnsupportedError
from ...kernels import Kernels, KernelSet
from .. import guard


class PagedKernels:
    """They are found when they are first needed, and a folder may have none."""

    def __init__(self, kernels: Kernels, drafts: bool = False) -> None:
        self._kernels, self._drafts = kernels, drafts
        self._paged: tuple[PagedDecoder, KernelSet] | None = None

    def snapshot(self, model: Snapshot) -> tuple[Snapshot, PagedDecoder] | str:
        """Or why pages cannot serve this model."""
        if (rotary := model.rotary) and (rope.has_state(rotary) or not guard.class_name(rotary)):
            return "no graph can hold its rotary embedding"
        if (found := self._paged) is None or found[0].source is not model.decoder:
            try:
                paged = PagedDecoder(model.decoder)
                uses = paged.kernels | (paged.draft_kernels if self._drafts else {})
                served = {wanted: wanted for wanted in uses}
                found = self._paged = paged, KernelSet(self._kernels, served, model.dtype)
            except UnsupportedError as reason:
                return str(reason)
        if isinstance(kernels := found[1].found(model.dtype), str):
            return kernels
        return model._replace(decoder=found[0].decoder, kernels=model.kernels | kernels), found[0]
