"""Hold a checkpoint's tensors to their dialect. The server and the Python API both do, before they read one."""

import torch
from torch import Tensor

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.formats.dialects.dialect import Dialect, Packing

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_SAME_BITS = {"uint8": [torch.int8], "int8": [torch.uint8], "int32": [torch.uint32]}
_SCALES = {"uint8": (torch.uint8, torch.float8_e8m0fnu), "float8_e4m3fn": (torch.float8_e4m3fn,)}


def stored_shape(dialect: Dialect, name: str, rows: int | None, columns: int) -> tuple[int | None, ...] | None:
    """Return the shape of a matrix's tensor in the checkpoint, with None for what is not known."""
    words, groups = rows and rows // 8, columns // dialect.group_size
    codes = (words, columns) if dialect.packing == Packing.AWQ else (rows, columns // dialect.codes_per_element)
    shapes = {dialect.codes: codes, dialect.scales: (rows, groups), dialect.zero_points: (words, groups)}
    if name in shapes:
        return shapes[name][:: -1 if dialect.is_transposed else 1]
    return (rows,) if name == dialect.row_scale else None


def checked(tensor: Tensor, where: str, dialect: Dialect, name: str, rows: int | None, columns: int) -> Tensor:
    """Return a tensor of a matrix of that size, or raise. E8M0 scales come back as bytes, which a cast would ruin."""
    dtypes: tuple[torch.dtype, ...] = _FLOATS
    if name in (dialect.codes, dialect.zero_points):
        dtypes = getattr(torch, dialect.codes_type), *_SAME_BITS.get(dialect.codes_type, ())
    elif name == dialect.scales:
        dtypes = _SCALES.get(str(dialect.format.scale_type), _FLOATS)

    needs, shape = f"{dialect.source} {dialect.name} needs", stored_shape(dialect, name, rows, columns)
    if tensor.dtype not in dtypes:
        raise PluginError(
            f"{where} has dtype {tensor.dtype}, and {needs} {dtypes[0]}. Is the quantization config this checkpoint's?"
        )
    if shape and (
        tensor.dim() != len(shape) or any(n not in (None, m) for n, m in zip(shape, tensor.shape, strict=False))
    ):
        raise PluginError(f"{where} has shape {tuple(tensor.shape)}, and with this config {needs} {shape}")
    if name == dialect.tensor_scale and rows and tensor.numel() != 1:
        raise PluginError(f"{where} has shape {tuple(tensor.shape)}, and {needs} one number")
    return tensor.view(torch.uint8) if tensor.dtype == torch.float8_e8m0fnu else tensor


def bad_values(tensor: Tensor, dialect: Dialect, name: str) -> Tensor:
    """Return where a tensor of scales is not finite, or would not be once it is inverted."""
    if tensor.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return tensor.view(torch.uint8) == 0xFF
    if tensor.dtype == torch.float8_e4m3fn:
        return tensor.view(torch.uint8) & 0x7F == 0x7F
    bad = ~tensor.isfinite()
    return bad | (tensor == 0) if name == dialect.tensor_scale and dialect.tensor_scale_divides else bad


def check_unused(tensor: Tensor, where: str, name: str) -> None:
    """Raise if a tensor that the kernels do without says something else than the config does."""
    if name == "bias" and tensor.any():
        raise PluginError(f"{where} is not zero, and the kernels add no bias")
    # Either convention will do, since tools have mislabelled theirs.
    if name == "qzeros" and not any((tensor.view(torch.int32) == word).all() for word in (0x77777777, -0x77777778)):
        raise PluginError(f"{where} holds zero points other than 8, and the config says that the weights are symmetric")
