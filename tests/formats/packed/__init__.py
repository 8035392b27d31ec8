"""Matrices as ModelOpt and Quark packed them. See make.py."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

from tests.fakes.quantization import CONFIGS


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

    return {name: resize(tensor) for name, tensor in matrix.items()}
