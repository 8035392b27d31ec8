"""A replay goes straight to Triton's launchers, with addresses in place of tensors."""

from unittest import mock

import pytest
import torch
import triton

from tests.helpers.kernels import plain
from vllm_kimi_plugin.hardware import NAMED_GPUS
from vllm_kimi_plugin.kernels.launch.replay import run_recorded
from vllm_kimi_plugin.kernels.launch.steps import launch
from vllm_kimi_plugin.tools.emulator import Fault, emulate


def triple(scratch_size, out, x):
    doubled = x.new_empty(int(scratch_size))
    launch(plain.add, (3,), x, x, doubled, len(x), 1024)
    launch(plain.add, (3,), doubled, x, out, len(x), 1024)


def run(scratch_size=3001):
    out, x = torch.empty(3001), torch.randn(3001)
    run_recorded(triple, str(scratch_size), out, x)
    assert torch.equal(out, 3 * x)


@pytest.mark.usefixtures("emulator")
def test_a_buffer_keeps_its_bounds_inside_the_workspace():
    run()
    with pytest.raises(Fault, match=r"out of bounds: .* to 12004 of out, which has 12000"):
        run(scratch_size=3000)


@pytest.mark.usefixtures("emulator")
def test_a_second_call_does_not_ask_triton_for_a_kernel(monkeypatch):
    run()
    monkeypatch.setattr(plain.add, "run", None)
    run()


def test_one_plan_has_each_devices_own_code():
    for name in ("mi300x", "mi355x"):
        with emulate(NAMED_GPUS[name]) as emulator, mock.patch.object(emulator, "launch", wraps=emulator.launch) as spy:
            run()
        assert [emulator.arch.name in call.args[0].assembly for call in spy.call_args_list] == [True, True]


@pytest.mark.usefixtures("emulator")
def test_a_profilers_hook_reaches_the_launcher(monkeypatch):
    run()
    hooks, hook = [], object()
    compiled = plain.add.warmup(*[torch.empty(3001)] * 3, 3001, 1024, grid=(3,))
    monkeypatch.setattr(compiled, "_init_handles", lambda: None)
    monkeypatch.setattr(compiled, "_run", lambda *rest, real=compiled.run: (hooks.append(rest[7]), real(*rest)))
    run()
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", hook)
    run()
    assert hooks == [None, None, hook, hook]
