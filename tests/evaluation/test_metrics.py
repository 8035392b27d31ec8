import math

import pytest
import torch

from vllm_kimi_plugin.tools.evaluation.metrics import compare


def test_known_distributions():
    baseline, other = torch.tensor([[0.6, 0.4, 0.0]] * 64).log(), torch.tensor([[0.25, 0.5, 0.25]] * 64).log()
    result = compare([(torch.zeros(64, dtype=torch.long), baseline, other + 7)] * 2)
    assert (result.tokens, result.top1_agreement) == (128, 0)
    assert result.perplexity == pytest.approx(4)
    assert result.perplexity_change == pytest.approx(0.6 / 0.25 - 1, rel=1e-5)
    assert result.kl == pytest.approx(0.6 * math.log(0.6 / 0.25) + 0.4 * math.log(0.4 / 0.5), rel=1e-5)


def test_the_interval_covers_the_truth_about_95_times_in_100():
    generator, odds = torch.Generator().manual_seed(0), torch.tensor([0.7, 0.2, 0.1])
    logits, truth = odds.log().expand(2048, -1), math.exp(-(odds * odds.log()).sum())
    samples = (torch.multinomial(odds, 2048, True, generator=generator) for _ in range(200))
    intervals = [compare([(targets, logits, logits)]).perplexity_interval for targets in samples]
    assert 180 <= sum(low < truth < high for low, high in intervals) <= 198
