from types import SimpleNamespace

import pytest
import torch

from vllm_kimi_plugin.hardware import GFX942, GFX950, SM90, Gpu, detect_gpu


@pytest.mark.parametrize(
    ("name", "capability", "arch"),
    [
        (None, (9, 0), SM90),
        (None, (8, 9), None),
        (None, (10, 0), None),
        ("gfx942:sramecc+:xnack-", (9, 4), GFX942),
        ("gfx950", (9, 5), GFX950),
        ("gfx90a:sramecc+", (9, 0), None),  # Reports Hopper's capability.
    ],
)
def test_detection(monkeypatch, name, capability, arch):
    properties = SimpleNamespace(gcnArchName=name, major=capability[0], minor=capability[1], multi_processor_count=80)
    monkeypatch.setattr(torch.version, "hip", name and "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert detect_gpu() == (arch and Gpu(arch, 80))
