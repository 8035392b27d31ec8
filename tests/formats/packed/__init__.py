"""Matrices as ModelOpt, Quark and llm-compressor packed them. See make.py and llm_compressor.py."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

from tests.helpers.fakes.quantization import CONFIGS

LLM_COMPRESSOR = ("llmc-w4a16", "llmc-w4a16-g64", "llmc-w4afp8", "llmc-w4afp8-packed")


def load(dialect):
    """The quantization config, and each matrix's tensors, with what the tool says they stand for as "value"."""
    with safe_open(Path(__file__).with_name(f"{dialect}.safetensors"), "pt") as file:
        exported, matrices = (file.metadata() or {}).get("quantization_config"), [{}, {}, {}]
        for key in list(file.keys()):
            matrices[int(key[0])][key[2:]] = file.get_tensor(key)
    return json.loads(exported) if exported else dict(CONFIGS[dialect]), matrices


def sized(matrix, rows, columns, generator):
    """A matrix of another size, from rows drawn at random."""
    all_rows, all_columns = matrix["value"].shape
    picked = torch.randint(all_rows, (rows,), generator=generator)

    def resize(tensor):
        if tensor.shape[:1] != (all_rows,):
            return tensor.clone()
        return (
            tensor[picked]
            if tensor.dim() == 1
            else tensor[picked, : tensor.shape[1] * columns // all_columns].contiguous()
        )

    shape = torch.tensor([rows, columns])
    return {name: shape if name == "weight_shape" else resize(tensor) for name, tensor in matrix.items()}
