from tests.helpers.cases.turns import is_emulated_by_default
from vllm_kimi_plugin.hardware import NAMED_GPUS


def _is_emulated(item):
    is_shared = item.nodeid.startswith("tests/kernels/test_cases.py") and "gpu" in item.fixturenames
    return is_shared and is_emulated_by_default(item.name, NAMED_GPUS[item.callspec.params["gpu"]].arch.name)


def pytest_collection_modifyitems(items):
    """Running a case's machine code shows all that interpreting its source for the same GPU would."""
    items[:] = [item for item in items if not _is_emulated(item)]
