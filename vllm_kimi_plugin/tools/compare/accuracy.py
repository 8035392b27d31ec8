"""A task of `lm-eval`, question by question, so that the two sides can be paired."""

import glob
import json

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.compare.session import Result, Session

_LONGEST_TEXT = 1000


def measure_accuracy(task: str, limit: int | None, session: Session) -> Result:
    """`scores` has, for each metric, 0 or 1 by question. `answers` has each question's target and the model's text."""
    model = {
        "model": session.model_name,
        "base_url": f"{session.server.url}/v1/completions",
        "tokenizer_backend": "none",
        "num_concurrent": 64,
        "timeout": 3600,
    }
    arguments = ["run", "--model=local-completions", f"--model_args={json.dumps(model)}", "--log_samples"]
    arguments += [f"--tasks={glob.escape(task)}", *([f"--limit={limit}"] if limit else [])]
    scores: dict[str, dict[str, float]] = {}
    answers = {}
    with session.client("lm-eval", "lm_eval", arguments, "--output_path") as folder:
        for path in sorted(folder.rglob("samples_*.jsonl")):
            name = path.stem.removeprefix("samples_").rpartition("_")[0]
            # Not `splitlines`, which also splits at characters that a model may write.
            for sample in map(json.loads, filter(None, path.read_text(encoding="utf-8").split("\n"))):
                question = f"{name} {sample['doc_id']}"
                texts = {"expected": sample["target"], "answer": sample["resps"][0][0]}
                answers[question] = {key: str(text)[-_LONGEST_TEXT:] for key, text in texts.items()}
                for metric in sample["metrics"]:
                    variant = "" if sample["filter"] == "none" else f", {sample['filter']}"
                    scores.setdefault(f"{name}: {metric}{variant}", {})[question] = sample[metric]
    scores = {metric: each for metric, each in scores.items() if all(score in (0, 1) for score in each.values())}
    if not scores:
        raise PluginError(f"{task} has no metric that marks each answer right or wrong")
    return {"scores": scores, "answers": answers}
