"""Save a model's logits for a text. `vllm-kimi eval` runs this module once for each backend."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.gauges import worker_gauges
from vllm_kimi_plugin.selection.gauges import Gauges


class LogitsRecorder:
    """A worker extension. vLLM's API would return whole distributions only as Python objects, one for each value."""

    get_model: Any

    def plugin_gauges(self) -> Gauges:
        """There is no API server to publish them."""
        return worker_gauges()

    def record_logits(self) -> None:
        from vllm.distributed import get_pp_group, get_tp_group

        # Only the last stage has logits.
        self._is_recording = get_pp_group().is_last_rank and get_tp_group().is_first_rank
        if not self._is_recording:
            return
        model = self.get_model()
        compute, self._recorded = model.compute_logits, list[Tensor]()

        def compute_and_record(*args: Any, **kwargs: Any) -> Any:
            logits = compute(*args, **kwargs)
            self._recorded.append(logits.to("cpu", copy=True))
            return logits

        model.compute_logits = compute_and_record

    def save_logits(self, path: str, targets: list[int], logprobs: list[float]) -> None:
        """`logprobs` are vLLM's own for the targets, and prove that the rows are the right ones."""
        if not self._is_recording:
            return
        logits, tokens = max(self._recorded, key=len)[: len(targets)], torch.tensor(targets)
        self._recorded.clear()
        found = logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        torch.testing.assert_close(found, torch.tensor(logprobs), atol=0.01, rtol=0.001)
        torch.save((tokens, logits), path)


def score(folder: Path, model: str, text: str, tokens: int, window: int, options: dict[str, Any]) -> None:
    from vllm import LLM, SamplingParams

    llm = LLM(
        model, max_model_len=window + 1, max_num_batched_tokens=window + 1, max_num_seqs=1, enable_prefix_caching=False,
        enforce_eager=True, worker_extension_cls=f"{__spec__.name}.LogitsRecorder", **options,
    )  # fmt: skip
    ids = llm.get_tokenizer().encode(text, add_special_tokens=False)[: tokens + 1]
    if len(ids) < 3:
        raise PluginError("the text has fewer than 3 tokens")
    (folder / "gauges.json").write_text(json.dumps(llm.collective_rpc("plugin_gauges")))
    llm.collective_rpc("record_logits")
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    # Each window starts with the last token of the one before, so every token is predicted once.
    for start in range(0, len(ids) - 2, window - 1):
        prompt = ids[start : start + window]
        [result] = llm.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        logprobs = [top[token].logprob for token, top in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)]
        llm.collective_rpc("save_logits", args=(str(folder / f"{start:09}.pt"), prompt[1:], logprobs))


if __name__ == "__main__":
    score(Path(sys.argv[1]), **json.loads(Path(sys.argv[1], "request.json").read_text()))
