"""Quantize the experts of a small trained MoE to the nearest value, and put a text for `vllm-kimi eval` beside it.

python benchmarks/granite.py nvfp4 FOLDER
"""

import argparse
import shutil
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from vllm_kimi_plugin.demo.quantize import save_quantized, scheme_for
from vllm_kimi_plugin.formats import FORMATS

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = "python-docs.txt"


def quantize(number_format: str, folder: Path) -> Path:
    source = Path(snapshot_download(MODEL))
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        block, _, kind = name.removesuffix(".weight").rpartition(".")
        projections = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}.get(kind)
        if projections is None:
            tensors[name] = tensor
            continue
        for expert, fused in enumerate(tensor):
            for projection, weight in zip(projections, fused.chunk(len(projections)), strict=True):
                tensors[f"{block}.experts.{expert}.{projection}.weight"] = weight
    ignore = ["lm_head", "re:.*self_attn.*", r"re:.*\.gate$"]
    save_quantized(folder, tensors, scheme_for(number_format), r"\.experts\.", ignore)
    (folder / TEXT).write_text("\n".join(topics[name] for name in sorted(topics)), encoding="utf-8")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("number_format", choices=FORMATS)
    parser.add_argument("folder", type=Path)
    quantize(**vars(parser.parse_args()))
