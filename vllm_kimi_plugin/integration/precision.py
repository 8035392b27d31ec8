"""Tell the user that `auto` has lowered precision."""

import os

from vllm.config import get_current_vllm_config

from vllm_kimi_plugin.errors import logger
from vllm_kimi_plugin.selection.aiter import SITU_ACTIVATIONS
from vllm_kimi_plugin.selection.backend import Candidate
from vllm_kimi_plugin.selection.request import Deployment, Layer
from vllm_kimi_plugin.selection.vllm_kernels import VllmKernel
from vllm_kimi_plugin.settings import PRECISION, Backend, normalize


class PrecisionWarning:
    """Warns once for a model, from its first rank."""

    is_due = True

    def consider(self, layer: Layer, chosen: Candidate, deployment: Deployment) -> None:
        """Warn if this is the first choice that rounds more than the checkpoint asks for."""
        if not (self.is_due and chosen.lowers_precision):
            return
        # The selector does not know that the user has told AITER to keep 16 bits.
        keeps_16_bits = normalize(os.getenv(SITU_ACTIVATIONS, "")) in ("a16w4", "0")
        if layer.has_situ and chosen.name == VllmKernel.AITER and keeps_16_bits:
            return
        self.is_due = False
        advice = "cannot be met: nothing else may run them" if deployment.is_exact else "keeps the checkpoint's"
        batches = "large batches " if chosen.name == Backend.ADAPTIVE else ""
        parallel = get_current_vllm_config().parallel_config
        if parallel.rank == 0 and not parallel.data_parallel_rank_local:
            logger.warning(
                "vllm-kimi: `auto` lowers precision: it multiplies %sin FP8, first the %s %s on %s. %s=exact %s.",
                batches, layer.format, layer.kind, chosen.name, PRECISION, advice,
            )  # fmt: skip
