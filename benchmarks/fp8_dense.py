"""What vLLM's FP8 switch for attention and shared experts costs a model that granite.py has quantized. Runs on the CPU.

python benchmarks/fp8_dense.py FOLDER
"""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

from granite import TEXT

from vllm_kimi_plugin.tools.evaluation.metrics import compare
from vllm_kimi_plugin.tools.evaluation.runs import paired_windows, score
from vllm_kimi_plugin.tools.planner.command import fp8_option

SWITCH = json.loads(fp8_option(["self_attn", "shared_experts"]).partition("=")[2])


def main(folder: Path, tokens: int) -> None:
    request = {"model": str(folder), "text": (folder / TEXT).read_text("utf-8"), "tokens": tokens, "window": 1024}
    with tempfile.TemporaryDirectory() as scratch:
        baseline = Path(scratch, "baseline")
        score(baseline, {**request, "options": {"dtype": "float32"}}, "w4a16", "h100")
        for backend in ("w4a16", "w4a8"):
            options = {"dtype": "float32", "quantization_config": SWITCH}
            score(Path(scratch, backend), {**request, "options": options}, backend, "h100")
            comparison = compare(paired_windows(baseline, Path(scratch, backend)))
            print(json.dumps({"backend": backend, **asdict(comparison)}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=2046, help="how many to predict; default: %(default)s")
    main(**vars(parser.parse_args()))
