"""The options of vLLM's that may help a planned server, with what others have published of them and what they cost.

Each is planned on top of the chosen layout, and is offered only if the model then still fits and runs.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from vllm_kimi_plugin.tools.planner.command import OFFLOADING, SPECULATION, further_options
from vllm_kimi_plugin.tools.planner.fit import Fit, Serving
from vllm_kimi_plugin.tools.planner.sources import Source

_QUICK_REDUCE = "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION"
_SMALL_BATCH = 2048
_WORTHWHILE = 1.2
"""An option that is offered for its KV cache must make that so many times as large."""
_NO_ROUNDING = "It rounds nothing."
_UNMEASURED = "Its cost has not been measured here, so check it with vllm-kimi compare."


class Switch(NamedTuple):
    """An option to add to the planned command."""

    purpose: str
    add: str
    """A flag of `vllm serve`, or a variable to set before it."""
    published_effect: str | None
    accuracy_cost: str


def _for_more_cache(
    source: Source, fit: Fit, serving: Serving, contexts: list[int]
) -> Iterator[tuple[Switch, Fit, Serving]]:
    """Yield each option that could enlarge the KV cache, with no purpose yet, and the plan that it leads to."""
    layout, plan = fit.parallelism, source.estimator.fit
    for context in contexts if layout.context == 1 else ():
        published = "+43% throughput for Kimi K2 on a saturated H200 node; 6% to 9% less for K3 with short requests."
        accuracy = f"{_NO_ROUNDING} K2's GSM8K score was 93.9% with it and 94.2% without, which is within chance."
        switch = Switch("", f"--decode-context-parallel-size={context}", published, accuracy)
        yield switch, plan(layout._replace(context=context), serving), serving
    if not serving.kv_cache_dtype:
        changed, published = serving._replace(kv_cache_dtype="fp8"), "+27% throughput for K2.5 in MXFP4 on MI355X."
        accuracy = f"It rounds the KV cache to 8 bits. {_UNMEASURED}"
        yield Switch("", "--kv-cache-dtype=fp8", published, accuracy), plan(layout, changed), changed
    is_v4 = source.model and source.model.attention == "deepseek-v4"
    if is_v4 and not serving.max_num_batched_tokens and serving.sequences <= _SMALL_BATCH:
        changed = serving._replace(max_num_batched_tokens=_SMALL_BATCH)
        published = "A published V4 server on one MI300X runs with it. Its effect on speed was not given."
        switch = Switch("", f"--max-num-batched-tokens={_SMALL_BATCH}", published, _NO_ROUNDING)
        yield switch, plan(layout, changed), changed


def offered_switches(
    source: Source, fit: Fit, serving: Serving, contexts: list[int], is_amd: bool, has_draft: bool
) -> Iterator[Switch]:
    """Yield the options that apply to a plan. `contexts` are the sizes of DCP that its layout could have."""
    layout, model = fit.parallelism, source.model
    further = further_options(model, has_draft)
    drafting = source.with_draft().estimator if SPECULATION in further else None
    with_draft = drafting.fit(layout, serving) if drafting else None
    offers_draft = with_draft and with_draft.fits
    for switch, other, changed in _for_more_cache(source, fit, serving, contexts):
        if other.fits and other.cache_tokens >= _WORTHWHILE * fit.cache_tokens:
            excludes = drafting and offers_draft and not drafting.fit(other.parallelism, changed).fits
            purpose = f"{other.cache_tokens / fit.cache_tokens:.1f} times the KV cache"
            yield switch._replace(purpose=purpose + (", but not with the draft" if excludes else ""))
    if is_amd and layout.tensor in (2, 4, 8) and _QUICK_REDUCE not in os.environ:
        published = "+4% to 5% throughput for another model. vLLM's recipes for K2.5 and K2.6 set it."
        accuracy = f"It rounds what the GPUs send each other to 4 bits. {_UNMEASURED}"
        yield Switch("a faster all-reduce", f"{_QUICK_REDUCE}=INT4", published, accuracy)
    yield Switch(OFFLOADING, further[OFFLOADING], None, _NO_ROUNDING)
    if offers_draft:
        published = "With DeepSeek-V4's draft, one user on an MI300X went from 57 to 169 tokens a second."
        accuracy = "It costs nothing, since the model checks every drafted token."
        yield Switch(SPECULATION, further[SPECULATION], published, accuracy)
