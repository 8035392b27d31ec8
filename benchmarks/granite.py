"""Quantize the experts of a small trained MoE to the nearest value, and put a text for `vllm-kimi eval` beside it.

python benchmarks/granite.py nvfp4 FOLDER
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from vllm_kimi_plugin.formats import FORMATS
from vllm_kimi_plugin.tools.demo import granite

MODEL = granite.MODEL
TEXT = "python-docs.txt"


def quantize(number_format: str, folder: Path) -> Path:
    granite.quantize(number_format, folder)
    (folder / TEXT).write_text("\n".join(topics[name] for name in sorted(topics)), encoding="utf-8")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("number_format", choices=[*FORMATS, "int4-zp-g128"])
    parser.add_argument("folder", type=Path)
    quantize(**vars(parser.parse_args()))
