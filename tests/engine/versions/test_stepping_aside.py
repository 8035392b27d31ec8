"""A vLLM that has changed runs as without the plugin, and a bug of the plugin's is raised."""

import inspect
from functools import partial

import pytest

from tests.helpers.rehearsal.planted import experts, new_abstract_method, rehearse_with, said


def _new_constructor_argument():
    from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

    original = FusedMoEMethodBase.__init__

    # vLLM's own callers would have changed with it.
    def changed(method, moe):
        original(method, moe)

    changed.__signature__ = inspect.signature(lambda method, moe, device: None)
    FusedMoEMethodBase.__init__ = changed


@pytest.mark.parametrize(
    ("change", "name"), [(_new_constructor_argument, "'device'"), (new_abstract_method, "warm_up")]
)
def test_a_changed_class_costs_its_feature(change, name, model):
    report = rehearse_with(change, "mi300x", model("k2-int4"), "-tp", 8)
    assert experts(report) == {("stock", "TritonWNA16Experts")}
    [warning] = said(report, "does without its kernels for experts")
    assert name in warning
    assert report.environment["VLLM_ROCM_USE_AITER"] == "1"


def test_a_changed_vllm_stops_a_named_backend(model):
    report = rehearse_with(_new_constructor_argument, "mi300x", model("k2-int4"), "-tp", 8, VLLM_KIMI_BACKEND="w4a8")
    assert "VLLM_KIMI_BACKEND=w4a8 cannot be met" in report.error


_BUGS = {
    "AttributeError": "None.shape",
    "TypeError": "select_backend(1, 2, 3, 4)",
    "ImportError": "from vllm_kimi_plugin.settings import absent",
    "KeyError": "{}[0]",
}


def _bug(module_name, function, statement, version):
    """Its frames are those of the plugin's module."""
    import importlib

    import vllm

    vllm.__version__ = version
    module = importlib.import_module(f"vllm_kimi_plugin.integration.{module_name}")
    code = f"def {function}(*_):\n from vllm_kimi_plugin.selection.backend import select_backend\n {statement}"
    exec(code, vars(module))


@pytest.mark.parametrize("error", _BUGS)
@pytest.mark.parametrize(
    ("place", "version"),
    [(("preflight", "sizer_of"), "0.35.0"), (("takeover", "plugin_method"), "0.99.0")],
    ids=["preflight", "trial"],
)
def test_a_bug_of_ours_is_raised(place, version, error, model):
    report = rehearse_with(partial(_bug, *place, _BUGS[error], version), "mi300x", model("k2-int4"), "-tp", 8)
    assert report.error.startswith(error)
    assert not said(report, "stepping aside")


def _version(version):
    import vllm

    vllm.__version__ = version


@pytest.mark.parametrize(("version", "count"), [("0.99.0", 1), ("0.35.0+rocm720", 0)])
def test_an_untested_version_is_named_once(version, count, model):
    report = rehearse_with(partial(_version, version), "mi300x", model("k2-int4"), "-tp", 8)
    assert experts(report) == {("adaptive", "plugin")}
    assert sum(f"vLLM {version} is untested" in line for line in report.warnings) == count
