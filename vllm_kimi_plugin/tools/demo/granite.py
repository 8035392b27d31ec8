"""A small trained MoE, with its experts rounded to the nearest 4-bit value."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_kimi_plugin import settings
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.storage import locked

if TYPE_CHECKING:
    from torch import Tensor

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENIZER = "tokenizer.json"

_VERSION = 1
"""Raise it whenever `quantize` writes something else, so that no older copy is served."""
_WEIGHTS = "model.safetensors"
_COPIED = (
    "config.json", "generation_config.json", TOKENIZER, "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt",
)  # fmt: skip
_PROJECTIONS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}
_UNQUANTIZED = ["lm_head", "re:.*self_attn.*", r"re:.*\.gate$"]

Watch = Callable[[list[str]], Iterable[str]]
"""Wraps the names of the matrices to quantize, for a progress bar."""


def download(name: str) -> Path:
    """One file of the model's, by way of Hugging Face's cache."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(MODEL, name))
    except Exception as error:  # The hub's errors, its HTTP client's and its downloader's have no other base in common.
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        advice = "Check the network, the free disk space and HF_HUB_OFFLINE, and try again."
        raise PluginError(f"cannot download {name} of {MODEL} ({cause}). {advice}") from error


def _split_experts(tensors: Mapping[str, "Tensor"]) -> Iterator[tuple[str, "Tensor"]]:
    """Granite keeps a layer's experts in two tensors, and a quantized checkpoint has one for each matrix."""
    for name, tensor in tensors.items():
        block, _, kind = name.removesuffix(".weight").rpartition(".")
        if kind not in _PROJECTIONS:
            yield name, tensor
            continue
        for expert, fused in enumerate(tensor):
            for projection, weight in zip(_PROJECTIONS[kind], fused.chunk(len(_PROJECTIONS[kind])), strict=True):
                yield f"{block}.experts.{expert}.{projection}.weight", weight


def quantize(number_format: str, folder: Path, watch: Watch = iter) -> None:
    """Download the model, and write it to `folder` as a compressed-tensors checkpoint."""
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    from vllm_kimi_plugin.tools.demo.quantize import compress_quickly, save_packed, scheme_for

    folder.mkdir(parents=True, exist_ok=True)
    for name in _COPIED:
        shutil.copyfile(download(name), folder / name)
    source, scheme = download(_WEIGHTS), scheme_for(number_format)
    try:
        tensors = dict(_split_experts(load_file(source)))
        experts = [name for name in tensors if ".experts." in name]
        packed = {name.removesuffix(".weight"): compress_quickly(tensors[name], scheme) for name in watch(experts)}
        save_packed(folder, tensors, packed, scheme, _UNQUANTIZED)
    except SafetensorError as error:  # A full disk, or a damaged download.
        raise PluginError(f"cannot quantize {source} into {folder}: {error}") from error


def cached_folder(number_format: str) -> Path:
    """Where `quantize_once` keeps the checkpoint. If the folder exists, it is whole."""
    return settings.cache_folder() / "demo" / f"{MODEL.partition('/')[2]}-{number_format}-v{_VERSION}"


def quantize_once(number_format: str, watch: Watch = iter) -> Path:
    """Returns the cached checkpoint, and makes it first if need be. A second process waits for the first."""
    folder = cached_folder(number_format)
    if folder.is_dir():
        return folder
    with locked(folder):
        if folder.is_dir():
            return folder
        # The name is fixed, so that this run removes what a killed one has left.
        partial = folder.with_name(f".{folder.name}.partial")
        _remove(partial)
        try:
            quantize(number_format, partial, watch)
            for path in partial.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            partial.rename(folder)
        finally:
            _remove(partial)
    return folder


def _remove(folder: Path) -> None:
    if folder.exists():
        shutil.rmtree(folder)
