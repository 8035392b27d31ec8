"""vLLM's own process groups and communicators, as one rank sees them. The other ranks are absent, and agree."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm.distributed import parallel_state

from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE

# These open the devices' memory to each other.
_LINKS = {
    "pynccl": "PyNcclCommunicator",
    "custom_all_reduce": "CustomAllreduce",
    "quick_all_reduce": "QuickAllReduce",
    "symm_mem": "SymmMemCommunicator",
    "flashinfer_all_reduce": "FlashInferAllReduce",
    "cuda_communicator": "AiterCustomAllreduce",
}


class _Link(SimpleNamespace):
    disabled = True
    # With NVLink multicast, DeepSeek-V4.1 would open more of it.
    mnnvl_lamport_ag_multicast_ptr = 0

    def destroy(self) -> None:
        pass

    close = destroy


def _in_the_same_node(group: Any, source_rank: int = 0) -> list[bool]:
    nodes = [rank // GPUS_PER_NODE for rank in torch.distributed.get_process_group_ranks(group)]
    return [node == nodes[source_rank] for node in nodes]


def _gather_copies(values: list[Any], value: Any, group: Any = None) -> None:
    values[:] = [value] * len(values)


def pretend_cluster() -> None:
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
    from vllm.distributed.eplb.eplb_state import EplbState

    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda ranks=None, **_: new_group(ranks, backend="fake")
    torch.distributed.all_gather_object = _gather_copies  # type: ignore[assignment]
    parallel_state.in_the_same_node_as = _in_the_same_node
    MessageQueue.create_from_process_group = lambda *_, **_named: None
    # It reads its maps back from the device, and opens links to move experts through.
    EplbState.add_model = lambda *_, **_named: None
    for module, name in _LINKS.items():
        setattr(import_module(f"vllm.distributed.device_communicators.{module}"), name, _Link)


def join_as(rank: int, ranks: int) -> None:
    """Leave the groups of the rank before, if there was one."""
    if torch.distributed.is_initialized():
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
