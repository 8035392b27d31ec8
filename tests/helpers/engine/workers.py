"""Importing this as a worker extension plants a fault, and has EPLB say where it puts the experts."""

from vllm.distributed import get_pp_group
from vllm.distributed.eplb import eplb_state

from vllm_kimi_plugin.kernels.moe.layer import MoEKernel


def _wrong_on_an_early_stage(kernel, out, *arguments, real=MoEKernel.__call__, **named):
    real(kernel, out, *arguments, **named)
    if not get_pp_group().is_last_rank and not kernel.layout.portable:
        out *= 2


def _telling(old, new, *arguments, real=eplb_state.rearrange_expert_weights_inplace):
    real(old, new, *arguments)
    print(f"placed {new.tolist()}", flush=True)


MoEKernel.__call__ = _wrong_on_an_early_stage
eplb_state.rearrange_expert_weights_inplace = _telling


class Planted:
    pass
