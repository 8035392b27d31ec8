"""The batches in which the real engine scores a window, and the logits that it saves."""

import pytest
import torch

from tests.helpers.engine import handmade
from tests.helpers.engine.engines import EXACT, engine
from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.tools.evaluation import scoring, windows
from vllm_kimi_plugin.tools.evaluation.runs import paired_windows
from vllm_kimi_plugin.tools.evaluation.windows import ANSWERS


def text(tokens):
    return torch.randint(256, (tokens,), generator=torch.Generator().manual_seed(0)).tolist()


def scoring_engine(folder, window, **options):
    return engine(folder, {**scoring.engine_options(window), **options}, backend="w4a16", kernels="reference")


def joined(folder):
    targets, logits, _ = map(torch.cat, zip(*paired_windows(folder, folder), strict=True))
    return targets.tolist(), logits


@torch.no_grad()
def test_the_experts_see_a_whole_window_then_a_prompt_and_small_batches(tiny, tmp_path, monkeypatch):
    checkpoint, ids, seen = tiny("int4"), text(134), []
    with scoring_engine(checkpoint.folder, 132) as running:
        method = running.model.model.layers[1].mlp.experts.routed_experts.quant_method
        apply = method.apply
        monkeypatch.setattr(method, "apply", lambda layer, x, **rest: seen.append(len(x)) or apply(layer, x, **rest))
        scoring.score_windows(running.llm, tmp_path, ids, 132, answers=True)
    assert seen == [132, 99, 16, 16, 1, 3, 1, 2]

    first, last = (checkpoint.model(torch.tensor([window])).logits[0, :-1] for window in (ids[:132], ids[131:]))
    targets, logits = joined(tmp_path)
    assert targets == ids[1:]
    torch.testing.assert_close(logits, torch.cat([first, last]), atol=EXACT, rtol=0)
    targets, logits = joined(tmp_path / ANSWERS)
    assert targets == [*ids[100:132], ids[133]]
    torch.testing.assert_close(logits, torch.cat([first[99:], last[1:]]), atol=EXACT, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_a_window_whose_logits_come_in_pieces(tiny, tmp_path):
    checkpoint, ids = tiny("int4"), text(1366)
    with scoring_engine(checkpoint.folder, 1366, hf_overrides={"max_position_embeddings": 2048}) as running:
        scoring.score_windows(running.llm, tmp_path, ids, 1366, answers=True)
    expected = checkpoint.model(torch.tensor([ids])).logits[0, :-1]
    torch.testing.assert_close(joined(tmp_path)[1], expected, atol=EXACT, rtol=0)
    torch.testing.assert_close(joined(tmp_path / ANSWERS)[1], expected[1025:], atol=EXACT, rtol=0)


@pytest.mark.slow
def test_linear_attention_keeps_its_state_from_batch_to_batch(tmp_path):
    handmade.kimi_k3(tmp_path)
    with scoring_engine(tmp_path, 80, language_model_only=True) as running:
        scoring.score_windows(running.llm, tmp_path, text(80), 80, answers=True)
    (_, whole), (_, answer) = (joined(tmp_path), joined(tmp_path / ANSWERS))
    torch.testing.assert_close(answer, whole[60:], atol=EXACT, rtol=0)


@pytest.mark.parametrize("rows", [[29], [21, 5, 5], [17, 13]])
def test_other_batches_than_those_asked_for_are_an_error(tmp_path, rows):
    recorder = scoring.LogitsRecorder()
    recorder._is_recording, recorder._batches = True, [[torch.zeros(count, 4)] for count in rows]
    with pytest.raises(PluginError, match=r"batches of \[20, 8\] tokens"):
        recorder.save_logits(tmp_path / "logits", [20, 8], [0], [0.0])


def test_the_window_for_a_prompt_is_the_shortest_that_has_it():
    for tokens in range(1, 2000):
        window = windows.window_for_prompt(tokens)
        assert windows.prompt_tokens(window - 1) < tokens == windows.prompt_tokens(window)
