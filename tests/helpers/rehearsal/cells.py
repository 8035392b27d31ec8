"""The cells of the matrix. The layouts and flags are those of vLLM's recipes for these models, and of docker/."""

import itertools
import json
import random
import shlex
from typing import NamedTuple

from tests.helpers.data import real_configs
from tests.helpers.rehearsal.configs import COMMUNITY, EAGLE3, OWN, checkpoint, files_of, write
from vllm_kimi_plugin import settings

GPUS = ("h200", "mi300x", "mi355x")
BACKENDS = tuple(map(str, settings.BACKENDS))
LAYOUTS = {
    "tp8": "-tp 8",
    "tp8-ep": "-tp 8 -ep",
    "tp8-dcp": "-tp 8 --decode-context-parallel-size 8",
    "dp4-ep": "-dp 4 -ep",
    "tp8-pp2": "-tp 8 -pp 2 --nnodes 2 --master-addr 127.0.0.1",
    "tp8-dp2": "-tp 8 -dp 2 --nnodes 2 --node-rank 1 --master-addr 127.0.0.1 --headless",
}
_PLAIN_FLAGS = {
    "none": "",
    "fp8-kv": "--kv-cache-dtype=fp8",
    "invariant": "VLLM_BATCH_INVARIANT=1",
    "strict": "VLLM_STRICT_QUANT_SCHEME=1",
    "offload": "--kv-offloading-size=64 --cpu-offload-gb=1",
}
FLAGS = (*_PLAIN_FLAGS, "recipe", "draft")

_TOOLS = "--trust-remote-code --enable-auto-tool-choice --tool-call-parser={0} --reasoning-parser={0}"
# For every GPU, for Hopper, and for AMD's.
_RECIPES = {
    "k2": (
        f"{_TOOLS.format('kimi_k2')} --mm-encoder-tp-mode=data",
        "",
        "VLLM_ROCM_USE_AITER=1 VLLM_ROCM_QUICK_REDUCE_QUANTIZATION=INT4",
    ),
    "k3": (
        f"{_TOOLS.format('kimi_k3')} --max-num-batched-tokens=4096",
        "--gpu-memory-utilization=0.97 --max-num-seqs=5 --max-model-len=32768 --moe-backend=marlin "
        "--disable-custom-all-reduce --no-enable-flashinfer-autotune --attention-backend=FLASHMLA",
        "VLLM_ROCM_USE_AITER=1 VLLM_ROCM_USE_AITER_MOE_SITUV2=a8w4 VLLM_USE_BREAKABLE_CUDAGRAPH=0 "
        "--gpu-memory-utilization=0.95 --mm-encoder-tp-mode=data --max-num-seqs=128 "
        "-cc.cudagraph_mode=FULL_DECODE_ONLY",
    ),
    "v4": (
        f"{_TOOLS.format('deepseek_v4')} --tokenizer-mode=deepseek_v4 --kv-cache-dtype=fp8 --block-size=256",
        "--no-enable-flashinfer-autotune",
        "VLLM_ROCM_USE_AITER=1 --distributed-executor-backend=mp --gpu-memory-utilization=0.9 --max-num-seqs=512 "
        "--max-num-batched-tokens=8192 -cc.mode=3 -cc.cudagraph_mode=FULL_DECODE_ONLY",
    ),
}
_FAMILIES = {"kimi_k2": "k2", "kimi_k25": "k2", "kimi_k3": "k3", "deepseek_v4": "v4"}


def family_of(model):
    return _FAMILIES.get(files_of(model)["config.json"]["model_type"])


def _draft(model, folder):
    if family_of(model) != "v4":
        draft = write(folder / "eagle3", {"config.json": EAGLE3})
        return {"method": "eagle3", "model": str(draft), "num_speculative_tokens": 3}
    if "dspark_block_size" in files_of(model)["config.json"]:
        return {"method": "dspark", "num_speculative_tokens": 7, "draft_sample_method": "probabilistic"}
    return {"method": "mtp", "num_speculative_tokens": 1}


class Cell(NamedTuple):
    gpu: str
    model: str
    backend: str = "auto"
    layout: str = "tp8"
    flags: str = "none"

    def __str__(self):
        return " ".join(self)

    def command(self, folder):
        """The arguments of `vllm serve`, and its variables."""
        if self.flags == "recipe":
            recipe = _RECIPES[family_of(self.model)]
            flags = f"{recipe[0]} {recipe[1 if self.gpu == 'h200' else 2]}"
        elif self.flags == "draft":
            flags = shlex.join(["--speculative-config", json.dumps(_draft(self.model, folder))])
        else:
            flags = _PLAIN_FLAGS[self.flags]
        words = shlex.split(f"{LAYOUTS[self.layout]} {flags} {settings.BACKEND}={self.backend}")
        variables = dict(word.split("=") for word in words if word.startswith("VLLM_"))
        arguments = [word for word in words if not word.startswith("VLLM_")]
        return [str(checkpoint(self.model, folder)), *arguments], variables


AXES = (GPUS, tuple(OWN), BACKENDS, tuple(LAYOUTS), FLAGS)


def pairs_of(cell):
    return set(itertools.combinations(enumerate(cell), 2))


def pairs_tried_by(cell):
    """A cell that is bound to be refused tries only the pair that it is refused for."""
    if cell.model.startswith("v4") and cell.layout == "tp8-dcp":
        return {((1, cell.model), (3, cell.layout))}
    if cell.flags == "strict" and cell.backend not in ("auto", "stock"):
        return {((2, cell.backend), (4, cell.flags))}
    return pairs_of(cell)


def pairwise_cells():
    """What most users run, then the cell with the most new pairs until none is left."""
    candidates = {cell: pairs_tried_by(cell) for cell in itertools.starmap(Cell, itertools.product(*AXES))}
    order = random.Random(0).sample(list(candidates), len(candidates))
    cells = [Cell(gpu, model) for gpu in GPUS for model in OWN]
    missing = set().union(*candidates.values()).difference(*map(pairs_of, cells))
    while missing:
        cells.append(max(order, key=lambda cell: len(candidates[cell] & missing)))
        missing -= candidates[cells[-1]]
    return sorted(cells)


def all_cells(gpu, model):
    """The first two are `auto` and `stock` with no flags."""
    plain = [Cell(gpu, model, backend) for backend in ("auto", "stock")]
    if not family_of(model):
        return plain
    deployments = {(layout, flags) for layout in LAYOUTS for flags in ("none", "recipe")}
    deployments |= {("tp8", flags) for flags in FLAGS}
    crossed = [Cell(gpu, model, backend, *deployment) for backend in BACKENDS for deployment in sorted(deployments)]
    return list(dict.fromkeys(plain + crossed))


def all_models():
    return [*OWN, *COMMUNITY, *real_configs()]
