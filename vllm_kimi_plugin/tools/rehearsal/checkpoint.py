"""A checkpoint as the rehearsal shows it to vLLM: a local folder that holds no code and names none."""

import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from vllm_kimi_plugin.models.files import read_json
from vllm_kimi_plugin.tools.configs import MODELOPT_CONFIG, find_config, with_modelopt_config

_DATA = (".json", ".safetensors")


def _without_code(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_code(item) for key, item in value.items() if key != "auto_map"}


def names_code(model: str) -> bool:
    return "auto_map" in read_json(find_config(model))


def spare_the_tokenizer(engram: Any) -> None:
    """DeepSeek-V4.1 reads it as the model is built, for a table of token ids."""
    initialize = engram.NgramHashState.__init__

    def without_tokenizer(state: Any, config: Any, layout: Any, *others: Any) -> None:
        table = [0] * config.model_config.get_vocab_size(), layout.compressed_vocab_size
        with (
            mock.patch("transformers.AutoTokenizer.from_pretrained"),
            mock.patch.object(engram, "build_compressed_token_map", return_value=table),
        ):
            initialize(state, config, layout, *others)

    engram.NgramHashState.__init__ = without_tokenizer


def stage(model: str, scratch: Path) -> Path:
    """`model` is a folder, a JSON file or a hub id."""
    source = find_config(model)
    config = read_json(source)
    with_modelopt_config(config, source)  # vLLM would take a second file that cannot be read for none.
    # vLLM tells some kinds of draft model by their names.
    folder = Path(tempfile.mkdtemp(dir=scratch), Path(model).name.removesuffix(".json") or "model")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(_without_code(config)))
    beside = source.parent.iterdir() if source.name == "config.json" else [source.with_name(MODELOPT_CONFIG)]
    for path in beside:
        if path.suffix in _DATA and path.name != "config.json" and path.is_file():
            (folder / path.name).symlink_to(path.resolve())
    return folder
