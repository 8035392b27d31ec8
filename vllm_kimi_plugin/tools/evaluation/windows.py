"""How `vllm-kimi eval` cuts a text into windows, and a window into a prompt and an answer."""

SHORTEST_WINDOW = 3
ANSWER_BATCH = 16
"""The most tokens of an answer that share a batch."""
FIRST_BATCH = "kimi_first_batch"
"""The key in a request's `extra_args` that says how many of its tokens share the first batch."""
ANSWERS = "answers"
"""The subfolder for the logits of each window's answer."""
ROWS_AT_ONCE = 1024
"""Of logits in float32. Those of a long window would take many gigabytes."""


def window_starts(tokens: int, window: int) -> range:
    """Each window starts with the last token of the one before, so every token is predicted once."""
    return range(0, tokens - SHORTEST_WINDOW + 1, window - 1)


def prompt_tokens(window: int) -> int:
    """The answer is the last quarter. It has two tokens at least, because the prompt's batch predicts its first."""
    return window - max(2, window // 4)


def window_for_prompt(tokens: int) -> int:
    """The shortest window whose prompt has that many tokens."""
    return max(tokens + 2, tokens + (tokens - 1) // 3)


def batch_sizes(window: int, first_batch: int) -> list[int]:
    return [first_batch, *(min(ANSWER_BATCH, window - start) for start in range(first_batch, window, ANSWER_BATCH))]
