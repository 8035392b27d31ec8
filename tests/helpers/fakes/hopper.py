"""A CUDA driver that keeps what it is asked to launch."""

from types import SimpleNamespace

from triton.backends.compiler import GPUTarget

from vllm_kimi_plugin.hardware import SM90


def cuda_version(cubin):
    """From the ABI version in its ELF header."""
    return {7: 12, 8: 13}[cubin[8]]


class HopperDriver:
    def __init__(self, loads_cuda_13=True):
        self.utils, self.loads_cuda_13, self.launches = self, loads_cuda_13, []

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SM90.shared_memory_bytes}

    def load_binary(self, name, cubin, shared, device):
        if cuda_version(cubin) == 13 and not self.loads_cuda_13:
            raise RuntimeError("Triton Error [CUDA]: device kernel image is invalid")
        return None, cubin, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, cubin, packed, launch_metadata, enter_hook, exit_hook, *arguments):
            self.launches.append(SimpleNamespace(grid=(x, y, z), cubin=cubin, arguments=arguments))

        return launch
