"""vLLM's engine core, up to the end of its KV cache plan, over one worker for each pipeline stage."""

import pickle
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE
from vllm_kimi_plugin.tools.rehearsal.worker import RehearsalWorker


def _check_node(parallel: Any) -> None:
    """A real worker finds this out when it looks for its device."""
    if parallel.use_ray or parallel.data_parallel_backend == "ray":
        return
    needed = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    if needed > GPUS_PER_NODE and parallel.distributed_executor_backend != "external_launcher":
        raise PluginError(f"this layout needs {needed} GPUs on one node")


class StageExecutor(Executor):
    """The first rank of a stage answers for all of them."""

    def _init_executor(self) -> None:
        parallel = self.parallel_config
        _check_node(parallel)
        if parallel.data_parallel_size > 1:
            parallel.data_parallel_rank_local = 0
            if not self.model_config.is_moe:
                parallel.reconfigure_for_independent_dp_rank()
        self.ranks_per_stage = parallel.world_size // parallel.pipeline_parallel_size
        self.workers: list[RehearsalWorker] = []
        for rank in range(0, parallel.world_size, self.ranks_per_stage):
            # As it reaches a worker's process.
            config = pickle.loads(pickle.dumps(self.vllm_config))
            with set_current_vllm_config(config):
                worker = RehearsalWorker(config, rank % GPUS_PER_NODE, rank, "", rank == 0)
                worker.init_device()
            worker.load_model()
            current_platform.update_block_size_for_backend(config)
            self.workers.append(worker)
        self.block_size: int = max(worker.cache_config.block_size for worker in self.workers)

    def collective_rpc(
        self, method: str, timeout: float | None = None, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> list[Any]:
        answers = []
        for worker in self.workers:
            with set_current_vllm_config(worker.vllm_config):
                answers += [getattr(worker, method)(*args, **kwargs or {})] * self.ranks_per_stage
        return answers

    def check_health(self) -> None:
        pass


def plan_kv_cache(executor: StageExecutor) -> Any:
    """Returns vLLM's plan, and leaves the capacity in the config."""
    core = EngineCore.__new__(EngineCore)
    core.vllm_config, core.model_executor, core.available_gpu_memory_for_kv_cache = executor.vllm_config, executor, 0
    return core._initialize_kv_caches(executor.vllm_config)
