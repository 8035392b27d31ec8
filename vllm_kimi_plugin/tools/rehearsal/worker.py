"""vLLM's GPU worker, without the steps that need a device or weights."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.offloader.base import NoopOffloader
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.cp_utils import check_attention_cp_compatibility
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.planner.fit import RESERVED_BYTES
from vllm_kimi_plugin.tools.rehearsal.cluster import join_as
from vllm_kimi_plugin.tools.rehearsal.layers import resident_bytes
from vllm_kimi_plugin.tools.rehearsal.tensors import META


def _create_only(loader: BaseModelLoader, vllm_config: Any, model_config: Any, prefix: str = "") -> torch.nn.Module:
    with set_default_torch_dtype(model_config.dtype), META:
        model: torch.nn.Module = loader.create_model(vllm_config, model_config, prefix)
    return model.eval()


class RehearsalWorker(Worker):
    """Builds the model as vLLM's GPU worker does, but on the meta device."""

    def _maybe_get_memory_pool_context(self, tag: str) -> AbstractContextManager[None]:
        """Sleep mode's allocator needs the driver."""
        return nullcontext()

    def init_device(self) -> None:
        parallel = self.parallel_config
        self.device = META
        current_platform.check_if_supports_dtype(self.model_config.dtype)
        join_as(parallel.data_parallel_rank * parallel.world_size + self.rank, parallel.world_size_across_dp)
        # Connectors open ports, and offloaders copy weights.
        with (
            mock.patch("vllm.v1.worker.gpu_worker.ensure_ec_transfer_initialized"),
            mock.patch("vllm.v1.worker.gpu.model_runner.create_offloader", return_value=NoopOffloader()),
        ):
            init_worker_distributed_environment(self.vllm_config, self.rank, local_rank=self.local_rank, backend="fake")
            self._init_workspace_and_model_runner()

    def load_model(self) -> None:
        with set_current_vllm_config(self.vllm_config), mock.patch.object(BaseModelLoader, "load_model", _create_only):
            self.model_runner.load_model()

    def models(self) -> dict[str, torch.nn.Module]:
        draft = self.model_runner.get_draft_model()
        return {"model": self.model_runner.get_model(), **({} if draft is None else {"draft": draft})}

    def weight_bytes(self) -> int:
        size, offload = resident_bytes(self.models().values()), self.vllm_config.offload_config
        if group := offload.prefetch.offload_group_size:
            return size - size * offload.prefetch.offload_num_in_group // group
        return max(0, size - int(offload.uva.cpu_offload_gb * 2**30))

    def determine_available_memory(self) -> int:
        """vLLM measures what a batch takes. Here that is `plan`'s allowance."""
        cache, memory, weights = self.cache_config, current_platform.get_device_total_memory(), self.weight_bytes()
        asked: int = cache.kv_cache_memory_bytes or 0
        # A given size overrides the share.
        allowed = memory if asked else memory * (cache.gpu_memory_utilization or cache.DEFAULT_GPU_MEMORY_UTILIZATION)
        if weights + (asked or RESERVED_BYTES) >= allowed:
            beside = f"--kv-cache-memory-bytes {asked / 1e9:.1f}" if asked else f"batches {RESERVED_BYTES / 1e9:.1f}"
            raise PluginError(
                f"the weights take {weights / 1e9:.1f} GB on a GPU and {beside}, but vLLM has {allowed / 1e9:.1f} GB"
            )
        return asked or int(allowed - weights - RESERVED_BYTES)

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "a rehearsal has no memory to measure"

    def disable_extensible_kv_cache(self) -> None:
        self.cache_config.enable_extensible_kv_cache = False

    def initialize_from_config(self, _kv_cache_configs: Any) -> None:
        check_attention_cp_compatibility(self.vllm_config)

    def notify_kv_cache_ready(self) -> None:
        pass

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(0.0, 0.0)
