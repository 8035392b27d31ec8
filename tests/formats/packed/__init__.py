"""Matrices as the quantizers themselves packed them. See make.py, llm_compressor.py and gptq_tools.py."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

from tests.helpers.fakes.quantization import CONFIGS

LLM_COMPRESSOR = ("llmc-w4a16", "llmc-w4a16-g64", "llmc-w4afp8", "llmc-w4afp8-packed", "llmc-w4a16-asym")
QWEIGHT = ("gptq", "gptq-zp", "gptq-v2-zp", "awq", "auto-round", "auto-round-zp", "auto-round-awq")


def load(dialect):
    """The quantization config, and each matrix's tensors, with what the tool says they stand for as "value"."""
    with safe_open(Path(__file__).with_name("samples") / f"{dialect}.safetensors", "pt") as file:
        exported, matrices = (file.metadata() or {}).get("quantization_config"), [{}, {}, {}]
        for key in list(file.keys()):
            matrices[int(key[0])][key[2:]] = file.get_tensor(key)
    return json.loads(exported) if exported else dict(CONFIGS[dialect]), matrices


def sized(matrix, rows, columns, generator):
    """A matrix of another size, from rows drawn at random."""
    all_rows, all_columns = matrix["value"].shape
    has_row_words = not {"qzeros", "weight_zero_point"}.isdisjoint(matrix)
    together = 8 if has_row_words else 1
    words = torch.randint(all_rows // together, (rows // together,), generator=generator)
    picked = (words[:, None] * together + torch.arange(together)).flatten()

    def resize_packed(name, tensor):
        if name == "g_idx":
            return tensor[:columns].clone()
        turn = torch.t if "qweight" in matrix and name != "value" else torch.clone
        part = turn(tensor)[picked if len(turn(tensor)) == all_rows else words]
        return turn(part[:, : part.shape[1] * columns // all_columns]).contiguous()

    def resize(name, tensor):
        if has_row_words:
            return resize_packed(name, tensor)
        if tensor.shape[:1] != (all_rows,):
            return tensor.clone()
        return (
            tensor[picked]
            if tensor.dim() == 1
            else tensor[picked, : tensor.shape[1] * columns // all_columns].contiguous()
        )

    shape = torch.tensor([rows, columns])
    return {name: shape if name == "weight_shape" else resize(name, tensor) for name, tensor in matrix.items()}
