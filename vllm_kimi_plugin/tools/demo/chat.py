"""Put one question to the trained model."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.storage import read_text
from vllm_kimi_plugin.tools.server import Server

MOST_QUESTION_TOKENS = 512
MOST_ANSWER_TOKENS = 256
CONTEXT_TOKENS = 1024
"""Room for the longest question, the chat template's own words and the longest answer."""


@dataclass(frozen=True)
class Reply:
    answer: str
    finish_reason: str
    """`length` if the answer was cut off."""
    prompt_tokens: int
    answer_tokens: int


def check_text(question: str) -> None:
    if not question.strip():
        raise PluginError('the question is empty. Try --chat "What is the capital of France?"')
    try:
        question.encode()
    except UnicodeError as error:
        raise PluginError("the question is not valid UTF-8 text") from error


def check_length(question: str, tokenizer_path: Path) -> None:
    from tokenizers import Tokenizer

    tokens = len(Tokenizer.from_str(read_text(tokenizer_path)).encode(question).ids)
    if tokens > MOST_QUESTION_TOKENS:
        raise PluginError(f"the question has {tokens} tokens, and the demo takes at most {MOST_QUESTION_TOKENS}")


def chat(server: Server, question: str, show: Callable[[str], object]) -> Reply:
    """`show` gets each piece of the answer as it arrives."""
    events = server.stream(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_completion_tokens=MOST_ANSWER_TOKENS,
        stream_options={"include_usage": True},
    )
    answer, finish_reason, usage = "", None, None
    for event in events:
        usage = event.get("usage") or usage
        for choice in event["choices"]:
            finish_reason = choice.get("finish_reason") or finish_reason
            if piece := choice["delta"].get("content"):
                answer += piece
                show(piece)
    if not (finish_reason and usage):
        raise PluginError("vllm serve ended its answer without saying why, or how many tokens it had")
    return Reply(answer, finish_reason, usage["prompt_tokens"], usage["completion_tokens"])
