"""Two things that a model can lose while its GSM8K stays: recall from a long prompt, and tool calls."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm_kimi_plugin.tools.compare.session import NotApplicableError, Result, Session

# Up to 2,048 tokens, sparse attention takes them all and its indexer decides nothing.
_PROMPT_TOKENS = (2560, 8192, 32768)
_PLACES = ("library", "harbour", "bakery", "observatory", "stadium")
_FILLER = (
    ("The ferry", "A courier", "The night train", "An inspector", "The gardener", "A delivery van"),
    ("left early", "was delayed", "arrived on time", "waited outside", "took the long way", "came back"),
    ("because of fog.", "after lunch.", "despite the rain.", "as usual.", "before sunrise.", "without notice."),
)
_THINKING_TOKENS = 4096
# A name, its parameters, and a request that needs it.
_TOOLS = (
    ("get_weather", {"city": "string"}, "What is the weather in Oslo right now?"),
    ("get_stock_price", {"ticker": "string"}, "Look up the current price of the stock with the ticker ACME."),
    ("set_timer", {"minutes": "integer"}, "Set a timer for 25 minutes."),
    ("write_file", {"path": "string", "text": "string"}, 'Write the line say "hi" to the file notes/a.txt.'),
    ("order_part", {"part": "string", "count": "integer"}, "Order 12 of the part with the name M4-bolt."),
)
_TYPES = {"string": str, "integer": int}


def _sentences(count: int, generator: random.Random) -> list[str]:
    return [" ".join(map(generator.choice, _FILLER)) for _ in range(count)]


def _recall(tokens: int, session: Session) -> list[Result]:
    generator = random.Random(tokens)
    sample_tokens = session.ask("/tokenize", prompt=" ".join(_sentences(40, generator)))["count"]
    sentences = _sentences(tokens * 40 // sample_tokens, generator)
    codes = dict(zip(_PLACES, map(str, generator.sample(range(100_000, 1_000_000), len(_PLACES))), strict=True))
    for index, (place, code) in enumerate(codes.items()):
        depth = (index + 0.5) / len(codes)
        sentences.insert(int(depth * len(sentences)), f"The door code of the {place} is {code}.")
    results = []
    for place, code in codes.items():
        # Text to continue, so that no chat template is needed and the model does not think first.
        question = f"Question: What is the door code of the {place}?\nAnswer: The door code of the {place} is"
        reply = session.ask(
            "/v1/completions", prompt=f"{' '.join(sentences)}\n\n{question}", max_tokens=12, temperature=0
        )
        answer = reply["choices"][0]["text"]
        results.append(
            {
                "question": f"{place}, in about {tokens:,} tokens",
                "prompt_tokens": reply["usage"]["prompt_tokens"],
                "expected": code,
                "answer": answer,
                "right": re.findall(r"\d+", answer)[:1] == [code],
            }
        )
    return results


def measure_recall(session: Session) -> Result:
    # The filler's length is estimated, and the facts and the question come on top.
    needs = {tokens: tokens * 11 // 10 + 512 for tokens in _PROMPT_TOKENS}
    lengths = [tokens for tokens, needed in needs.items() if needed <= session.max_model_len]
    if not lengths:
        raise NotApplicableError(f"it needs a --max-model-len of at least {min(needs.values())}")
    return {"answers": [result for tokens in lengths for result in _recall(tokens, session)]}


def _parses(message: dict[str, Any], name: str, parameters: dict[str, str]) -> bool:
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    try:
        values = [json.loads(call["arguments"]) for call in calls]
    except ValueError:
        return False
    expected = {parameter: _TYPES[kind] for parameter, kind in parameters.items()}
    types = [isinstance(each, dict) and {key: type(value) for key, value in each.items()} for each in values]
    return {call["name"] for call in calls} == {name} and all(each == expected for each in types)


def _definition(name: str, parameters: dict[str, str]) -> dict[str, Any]:
    properties = {parameter: {"type": kind} for parameter, kind in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(parameters)}
    return {"type": "function", "function": {"name": name, "description": name.replace("_", " "), "parameters": schema}}


def measure_tools(session: Session) -> Result:
    """With `auto`. For a required tool, vLLM would constrain the output, and any model's would parse."""
    if "enable-auto-tool-choice" not in session.command.flags:
        raise NotApplicableError("it needs --enable-auto-tool-choice and a --tool-call-parser")
    tools = [_definition(name, parameters) for name, parameters, _ in _TOOLS]

    def call(name: str, parameters: dict[str, str], question: str) -> Result:
        message = session.ask(
            "/v1/chat/completions", messages=[{"role": "user", "content": question}], tools=tools, tool_choice="auto",
            temperature=0, max_tokens=min(_THINKING_TOKENS, session.max_model_len // 2),
        )["choices"][0]["message"]  # fmt: skip
        calls = ["{name}({arguments})".format(**one["function"]) for one in message.get("tool_calls") or ()]
        answer = "\n".join(calls) or message.get("content") or ""
        return {"question": question, "expected": name, "answer": answer, "right": _parses(message, name, parameters)}

    pool = ThreadPoolExecutor(len(_TOOLS))
    try:
        return {"answers": list(pool.map(call, *zip(*_TOOLS, strict=True)))}
    finally:
        # After Ctrl-C the requests end only when the server is stopped.
        pool.shutdown(wait=False)
