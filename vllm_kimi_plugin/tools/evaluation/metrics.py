"""Compare two models' predictions for the same tokens."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm_kimi_plugin.tools.numbers import Z_95

_RUN = 32
"""Neighbouring tokens are alike, so intervals come from the means of runs of this many."""


@dataclass(frozen=True)
class Comparison:
    tokens: int
    perplexity: float
    perplexity_interval: tuple[float, float]
    perplexity_change: float
    """As a fraction of the baseline's."""
    perplexity_change_interval: tuple[float, float]
    """From the differences token by token, so far narrower than that of either perplexity."""
    kl: float
    """The mean of KL(baseline || this), in nats."""
    top1_agreement: float


def _interval(values: Tensor) -> tuple[float, float]:
    """95%, for the mean."""
    runs = torch.stack([run.mean() for run in values.tensor_split(max(2, len(values) // _RUN))])
    mean, margin = values.mean().item(), Z_95 * runs.std().item() / math.sqrt(len(runs))
    return mean - margin, mean + margin


def compare(windows: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Comparison:
    """Compare two models' predictions. A window has its true next tokens, the baseline's logits and the other's."""
    columns = []
    for targets, baseline_logits, logits in windows:
        baseline, other = baseline_logits.float().log_softmax(-1), logits.float().log_softmax(-1)
        loss, baseline_loss = (-one.gather(1, targets[:, None])[:, 0] for one in (other, baseline))
        kl = torch.where(baseline.isfinite(), baseline.exp() * (baseline - other), 0).sum(-1)
        columns.append(torch.stack([loss, loss - baseline_loss, kl, other.argmax(-1) == baseline.argmax(-1)]))
    loss, change, kl, agrees = torch.cat(columns, 1).double()
    (low, high), (change_low, change_high) = _interval(loss), _interval(change)
    return Comparison(
        tokens=len(loss),
        perplexity=math.exp(loss.mean()),
        perplexity_interval=(math.exp(low), math.exp(high)),
        perplexity_change=math.expm1(change.mean()),
        perplexity_change_interval=(math.expm1(change_low), math.expm1(change_high)),
        kl=kl.mean().item(),
        top1_agreement=agrees.mean().item(),
    )
