"""vLLM's IPC weight transfer, with files in place of CUDA's handles. Naming `Extension` has a worker import it."""

from dataclasses import dataclass

from safetensors import safe_open
from vllm.distributed.weight_transfer.base import WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine


@dataclass
class FileUpdate(WeightTransferUpdateInfo):
    path: str
    names: list[str]


class FileEngine(IPCWeightTransferEngine):
    update_info_cls = FileUpdate

    def receive_weights(self, update_info):
        with safe_open(update_info.path, "pt") as file:
            self.model.load_weights([(name, file.get_tensor(name)) for name in update_info.names])


class Extension:
    pass


del WeightTransferEngineFactory._registry["ipc"]
WeightTransferEngineFactory.register_engine("ipc", FileEngine)
