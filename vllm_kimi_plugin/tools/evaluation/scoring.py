"""Save a model's logits for a text. `vllm-kimi eval` runs this module once for each backend."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.integration.patches.gauges import worker_gauges
from vllm_kimi_plugin.selection.gauges import Gauges
from vllm_kimi_plugin.tools.evaluation import windows
from vllm_kimi_plugin.tools.evaluation.windows import ANSWERS, ROWS_AT_ONCE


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
        compute, self._batches = model.compute_logits, list[list[Tensor]]()

        def compute_and_record(*args: Any, **kwargs: Any) -> Any:
            logits = compute(*args, **kwargs)
            self._batches[-1].append(logits.to("cpu", copy=True))
            return logits

        model.compute_logits = compute_and_record
        model.register_forward_pre_hook(lambda *_: self._batches.append([]))

    def save_logits(self, path: str, sizes: list[int], targets: list[int], logprobs: list[float]) -> None:
        """Of the last tokens of a request, which must have run in batches of `sizes`.

        `logprobs` are vLLM's own for the targets, and prove that the rows are the right ones.
        """
        if not self._is_recording:
            return
        batches, self._batches = self._batches, []
        # A batch's logits come in pieces, and the sampler may ask for one row of its own before them.
        rows = [sum(map(len, pieces)) for pieces in batches]
        if len(rows) != len(sizes) or any(not 0 <= found - size <= 1 for found, size in zip(rows, sizes, strict=True)):
            raise PluginError(f"vLLM was to run batches of {sizes} tokens, but their logits have {rows} rows")
        logits = torch.cat([torch.cat(pieces)[-size:] for pieces, size in zip(batches, sizes, strict=True)])
        # The last token predicts nothing that is in the window.
        logits, tokens = logits[-len(targets) - 1 : -1].clone(), torch.tensor(targets)
        pairs = zip(logits.split(ROWS_AT_ONCE), tokens.split(ROWS_AT_ONCE), strict=True)
        found = torch.cat([some.float().log_softmax(-1).gather(1, wanted[:, None])[:, 0] for some, wanted in pairs])
        torch.testing.assert_close(found, torch.tensor(logprobs), atol=0.01, rtol=0.001)
        torch.save((tokens, logits), path)


def engine_options(window: int) -> dict[str, Any]:
    """Return the options of an engine that scores windows of this length."""
    return {
        "max_model_len": window + 1,
        "max_num_batched_tokens": window + 1,
        "max_num_seqs": 1,
        "enable_prefix_caching": False,
        "enforce_eager": True,
        "async_scheduling": False,
        "scheduler_cls": "vllm_kimi_plugin.tools.evaluation.scoring_scheduler.ScoringScheduler",
        "worker_extension_cls": f"{__spec__.name}.LogitsRecorder",
    }


def _score_window(llm: Any, path: Path, ids: list[int], first_batch: int, first_scored: int) -> None:
    """Saves the logits that predict `ids[first_scored:]`."""
    from vllm import SamplingParams

    extra_args = {windows.FIRST_BATCH: first_batch}
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False, extra_args=extra_args)
    [result] = llm.generate({"prompt_token_ids": ids}, sampling, use_tqdm=False)
    targets, tops = ids[first_scored:], result.prompt_logprobs[first_scored:]
    logprobs = [top[token].logprob for token, top in zip(targets, tops, strict=True)]
    llm.collective_rpc("save_logits", args=(str(path), windows.batch_sizes(len(ids), first_batch), targets, logprobs))


def score_windows(llm: Any, folder: Path, ids: list[int], window: int, answers: bool) -> None:
    """Runs each window as one batch, and with `answers` once more, as a prompt and an answer in small batches."""
    llm.collective_rpc("record_logits")
    (folder / ANSWERS).mkdir()
    for start in windows.window_starts(len(ids), window):
        name, tokens = f"{start:09}.pt", ids[start : start + window]
        _score_window(llm, folder / name, tokens, first_batch=len(tokens), first_scored=1)
        if answers:
            prompt = windows.prompt_tokens(len(tokens))
            _score_window(llm, folder / ANSWERS / name, tokens, first_batch=prompt, first_scored=prompt + 1)


def score(
    folder: Path, model: str, text: str, tokens: int, window: int, options: dict[str, Any], answers: bool = False
) -> None:
    from vllm import LLM

    llm = LLM(model, **engine_options(window), **options)
    ids = llm.get_tokenizer().encode(text, add_special_tokens=False)[: tokens + 1]
    if len(ids) < windows.SHORTEST_WINDOW:
        raise PluginError(f"the text has fewer than {windows.SHORTEST_WINDOW} tokens")
    (folder / "gauges.json").write_text(json.dumps(llm.collective_rpc("plugin_gauges")))
    score_windows(llm, folder, ids, window, answers)


if __name__ == "__main__":
    score(Path(sys.argv[1]), **json.loads(Path(sys.argv[1], "request.json").read_text()))
