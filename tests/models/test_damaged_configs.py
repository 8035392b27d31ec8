"""Damage each field of each family and dialect. The result is right, or an error names the field."""

import copy
import json
import math
import random
from functools import reduce
from operator import getitem

import pytest

from tests.helpers.data import real_configs
from tests.helpers.fakes.quantization import CONFIGS, modelopt
from tests.helpers.models.configs import MODELS
from tests.helpers.rehearsal.configs import EAGLE3, files_of, shorten
from vllm_kimi_plugin.errors import PluginError, UnknownModelError
from vllm_kimi_plugin.tools.planner import machine as planning
from vllm_kimi_plugin.tuning.profile import Profile

ABSENT = object()
DAMAGES = [
    None, ABSENT, True, False, 0, -7, 3, 0.5, 10**30, math.inf, math.nan,
    "", "false", "junk", "re:(", [], ["junk"], [[None]], {}, {"junk": 1},
]  # fmt: skip

_MIXED = {"model.layers.1.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16}}
_GROUP = {**CONFIGS["int4"]["config_groups"]["group_0"], "format": "pack-quantized", "output_activations": None}
_LAYERS = {"*self_attn*": CONFIGS["quark-w8a8"]["global_quant_config"]}
DIALECTS = {
    **CONFIGS,
    "compressed-in-full": {
        **CONFIGS["int4"],
        "config_groups": {"group_0": {**_GROUP, "weights": {**_GROUP["weights"], "actorder": "weight"}}},
        "transform_config": {},
        "kv_cache_scheme": {"num_bits": 8},
    },
    "modelopt-mixed": modelopt("MIXED_PRECISION", quantized_layers=_MIXED),
    "modelopt-groups": modelopt("NVFP4", config_groups=CONFIGS["nvfp4"]["config_groups"], group_size=16),
    "modelopt-second-file": {
        "quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*"], "kv_cache_quant_algo": "FP8"}
    },
    "quark-by-layer": {**CONFIGS["quark-mxfp4"], "layer_quant_config": _LAYERS, "algo_config": [{"name": "awq"}]},
    "fp8-ignoring": {**CONFIGS["fp8"], "ignored_layers": ["model.layers.0.attn.wq_b"], "expert_dtype": "fp4"},
}
FAMILIES = {
    **{name: MODELS[name] for name in ("k2-int4", "k3.1", "v3.2", "v4-dspark", "v4.1")},
    "qwen3_moe": {
        **EAGLE3, "model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 1024, "mlp_only_layers": [0], "decoder_sparse_step": 1, "tie_word_embeddings": False,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "vision_config": {"vt_hidden_size": 64, "depth": 2},
    },
}  # fmt: skip


def paths_in(value, path=()):
    """Of a list, only the first and last items."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else {0, len(value) - 1} if value else ():
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def damaged(value, path, damage):
    key, *rest = path
    value = copy.copy(value)
    if rest or damage is not ABSENT:
        value[key] = damaged(value[key], rest, damage) if rest else damage
    else:
        del value[key]
    return value


def could_be_meant(damage, original):
    """Whether it may describe another model, so that another answer is right."""
    if damage is None or damage is ABSENT or original is None:
        return True
    if type(damage) in (int, float):
        return type(original) in (int, float) and -8 < damage < 2**26 and (damage % 1 == 0 or type(original) is float)
    # Quark takes one stage or a list of them, and some flags take a word too.
    pairs = ({dict, list}, {bool, str}, {dict, str}) if original in ("local", "weight", "FP8", {"num_bits": 8}) else ()
    return type(damage) is type(original) or {type(damage), type(original)} in pairs


@pytest.fixture
def outcome(monkeypatch):
    """What `plan` takes from a config. It sizes each distinct model once."""
    monkeypatch.setattr(planning, "load_profile", lambda *_: Profile())
    machine, sized = planning.find_machine("mi300x"), set()

    def of(config):
        try:
            planner = planning.make_planner(config, machine)
        except PluginError as error:
            return error
        found = planner.sizer.model, planner.sizer.kv_itemsize, planning.longest_sequence(config)
        if found not in sized:
            sized.add(found)
            planner.best(1)
        return found

    return of


def faults_of(outcome, config, paths, count):
    right, generator = outcome(config), random.Random(0)
    assert not isinstance(right, PluginError), right
    for path in paths:
        name, original = next(key for key in reversed(path) if isinstance(key, str)), reduce(getitem, path, config)
        for damage in [None, *generator.sample(DAMAGES[1:], count)]:
            found = outcome(damaged(config, path, damage))
            if isinstance(found, PluginError):
                is_fine = name in str(found) and "wrong kind" not in str(found)
                # Without some of a list's names, one half of a fused module can be quantized alone.
                is_fine |= could_be_meant(damage, original) and "quantized alike" in str(found)
            elif damage is None and isinstance(path[-1], str):
                is_fine = found in (right, outcome(damaged(config, path, ABSENT)))
            else:
                is_fine = found == right or could_be_meant(damage, original)
                is_fine |= path[-1] in ("weight", "input_tensors", "algo_config") and isinstance(damage, dict | list)
            if not is_fine:
                shown = "absent" if damage is ABSENT else json.dumps(damage)
                yield f"{'.'.join(map(str, path))} = {shown}: {found if isinstance(found, PluginError) else 'misread'}"


def short(config):
    shorten(config := copy.deepcopy(config))
    return config


COUNTS = pytest.mark.parametrize("count", [4, pytest.param(len(DAMAGES) - 1, marks=pytest.mark.slow)])


@COUNTS
@pytest.mark.parametrize("name", DIALECTS)
def test_each_field_of_a_dialect(outcome, name, count):
    quantization = DIALECTS[name]
    base = MODELS["v4-mxfp4"] if quantization.get("quant_method") == "fp8" else FAMILIES["qwen3_moe"]
    config = {**short(base), "quantization_config": quantization}
    paths = [path for path in paths_in(config) if path[0] == "quantization_config"]
    assert not (faults := "\n".join(faults_of(outcome, config, paths, count))), faults


@COUNTS
@pytest.mark.parametrize("name", FAMILIES)
def test_each_field_of_a_family(outcome, name, count):
    config = short(FAMILIES[name])
    paths = [path for path in paths_in(config) if name == "k3.1" or "quantization_config" not in path[:-1]]
    assert not (faults := "\n".join(faults_of(outcome, config, paths, count))), faults


@pytest.mark.parametrize("name", real_configs())
def test_no_published_config_is_refused(outcome, name):
    files = files_of(name)
    config, second = short(files["config.json"]), files.get("hf_quant_config.json")
    for one in (config, {**config, "quantization_config": second}):
        found = outcome(one)
        assert not isinstance(found, PluginError) or isinstance(found, UnknownModelError), found


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("k2-int4", ("text_config", "num_experts_per_tok")),
        ("k3.1", ("text_config", "num_experts_per_token")),
        ("v4.1", ("text_config", "dspark_num_experts_per_tok")),
        ("v4-dspark", ("num_experts_per_tok",)),
        ("qwen3_moe", ("num_experts_per_tok",)),
    ],
)
def test_a_token_cannot_choose_more_experts_than_there_are(outcome, name, path):
    assert f"{path[-1]} must be at most" in str(outcome(damaged(FAMILIES[name], path, 897)))
