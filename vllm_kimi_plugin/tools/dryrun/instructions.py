"""The machine instructions that the kernels name, modelled from their ISA manuals.

With these, the interpreter runs the same source as a GPU, operand order included.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from vllm_kimi_plugin.formats.number_format import E2M1_VALUES


def _bytes(*words: np.ndarray) -> np.ndarray:
    return np.stack(words, axis=-1).view(np.uint8)


def _pick(choices: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    starts = np.arange(0, choices.size, choices.shape[-1]).reshape(*choices.shape[:-1], 1)
    return choices.take(starts + selectors).view(np.uint32)[..., 0]


def prmt(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """PTX `prmt.b32 d, a, b, c`: a holds bytes 0-3. A nibble's top bit asks for the byte's sign."""
    source = _bytes(a, b)
    selectors = (c[..., None] >> np.arange(0, 16, 4, dtype=np.uint32)) & 15
    return _pick(np.concatenate([source, (source >> 7) * 0xFF], axis=-1), selectors)


def v_perm_b32(s0: np.ndarray, s1: np.ndarray, s2: np.ndarray) -> np.ndarray:
    """CDNA `v_perm_b32 d, s0, s1, s2`: s1 holds bytes 0-3. Then come the signs of the odd bytes, 0x00 and 0xFF."""
    source = _bytes(s1, s0)
    zero = np.zeros_like(source[..., :1])
    choices = np.concatenate([source, (source[..., 1::2] >> 7) * 0xFF, zero, ~zero], axis=-1)
    return _pick(choices, np.minimum(_bytes(s2), 13))


def _unpair(words: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(words[..., None].copy()).view(dtype)


def _pair(values: torch.Tensor) -> np.ndarray:
    return values.view(torch.uint32)[..., 0].numpy()


def _fma_pairs(dtype: torch.dtype, *words: np.ndarray) -> np.ndarray:
    a, b, c = (_unpair(one, dtype).double() for one in words)
    # Rounded to the dtype's grid here, because torch would round twice, by way of float32.
    exact, limits = a * b + c, torch.finfo(dtype)
    steps = torch.frexp(exact.abs().clamp(min=limits.tiny)).exponent.sub(1).double().exp2() * limits.eps
    return _pair(((exact / steps).round() * steps).to(dtype))


def _max_pairs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.maximum(a & 0xFFFF, b & 0xFFFF) | np.maximum(a >> 16, b >> 16) << 16


def _fp8_bytes(dtype: torch.dtype, *values: np.ndarray) -> np.ndarray:
    return _pair(torch.from_numpy(np.stack(values, -1)).to(dtype))


def _fp4_pairs(dtype: torch.dtype, codes: np.ndarray, scales: np.ndarray, byte: np.ndarray) -> np.ndarray:
    """Only the exponent of a scale counts."""
    nibbles = ((codes >> 8 * byte)[..., None] >> np.array([0, 4], np.uint32)) & 15
    powers = (scales.view(np.uint32) & 0x7F800000).view(np.float32)
    return _pair(torch.from_numpy(np.array(E2M1_VALUES, np.float32)[nibbles] * powers[..., None]).to(dtype))


_Model = Callable[..., np.ndarray]
_PTX: dict[str, _Model] = {
    "prmt.b32 $0, $1, $2, $3;": prmt,
    # The table is the function's value for a = 0xF0, b = 0xCC and c = 0xAA.
    "lop3.b32 $0, $1, $2, $3, 0xEA;": lambda a, b, c: a & b | c,
    "fma.rn.f16x2 $0, $1, $2, $3;": partial(_fma_pairs, torch.float16),
    "fma.rn.bf16x2 $0, $1, $2, $3;": partial(_fma_pairs, torch.bfloat16),
    "max.u16x2 $0, $1, $2;": _max_pairs,
    # Launches run one after the other here, and there is no cache.
    "griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, $1;": lambda value: value,
    "prefetch.global.L2 [$1]; mov.u32 $0, 0;": lambda addresses: np.zeros(addresses.shape, np.uint32),
    # The first source of a conversion goes to the upper byte.
    "{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3;"
    " mov.b32 $0, {low, high};}": partial(_fp8_bytes, torch.float8_e4m3fn),
}
_AMD: dict[str, _Model] = {
    "llvm.amdgcn.perm": v_perm_b32,
    "vllm_kimi_fence": np.zeros_like,
    "vllm_kimi_twice": lambda words: (words & 0xFFFF) * np.uint32(0x10001),
    "vllm_kimi_fma_pairs": partial(_fma_pairs, torch.float16),
    "vllm_kimi_max_pairs": _max_pairs,
    "vllm_kimi_to_fp8e4nv": partial(_fp8_bytes, torch.float8_e4m3fn),
    "vllm_kimi_to_fp8e4b8": partial(_fp8_bytes, torch.float8_e4m3fnuz),
    "vllm_kimi_fp4_to_fp16": partial(_fp4_pairs, torch.float16),
    "vllm_kimi_fp4_to_bf16": partial(_fp4_pairs, torch.bfloat16),
}


def _run(models: dict[str, _Model], name: str, inputs: list[TensorHandle]) -> TensorHandle:
    if name not in models:
        raise NotImplementedError(f"the interpreter has no model of {name!r}")
    return TensorHandle(models[name](*(operand.data for operand in inputs)).view(np.uint32), tl.uint32)


def inline_asm(_builder: Any, text: str, _constraints: str, inputs: list[TensorHandle], *_options: Any) -> Any:
    result = _run(_PTX, text, inputs)
    return SimpleNamespace(get_result=lambda _index: result)


def intrinsic(_builder: Any, _library: str, _path: str, name: str, inputs: list[TensorHandle], *_options: Any) -> Any:
    return _run(_AMD, name, inputs)
