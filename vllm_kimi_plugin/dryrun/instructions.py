"""The two machine instructions that the kernels name, modelled from their ISA manuals.

With these, the interpreter runs the same source as a GPU, operand order included.
"""

import re
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle


def _bytes(*words: np.ndarray) -> np.ndarray:
    return np.stack(words, axis=-1).view(np.uint8)


def _pick(choices: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(np.take_along_axis(choices, selectors, axis=-1)).view(np.uint32)[..., 0]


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


def inline_asm(_builder: Any, text: str, _constraints: str, inputs: list[TensorHandle], *_options: Any) -> Any:
    operands = re.fullmatch(r"prmt\.b32 \$0, \$(\d), \$(\d), \$(\d);", text)
    if operands is None:
        raise NotImplementedError(f"the interpreter has no model of {text!r}")
    result = TensorHandle(prmt(*(inputs[int(index) - 1].data for index in operands.groups())), tl.uint32)
    return SimpleNamespace(get_result=lambda _index: result)


def intrinsic(_builder: Any, _library: str, _path: str, name: str, inputs: list[TensorHandle], *_options: Any) -> Any:
    if name == "vllm_kimi_fence":
        return inputs[0]
    if name != "llvm.amdgcn.perm":
        raise NotImplementedError(f"the interpreter has no model of {name}")
    return TensorHandle(v_perm_b32(*(operand.data for operand in inputs)), tl.uint32)
