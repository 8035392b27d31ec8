"""Compare a server's logprobs with a transformers model's."""

from dataclasses import dataclass
from typing import Any

import torch

from vllm_kimi_plugin.tools.server import Server

_TOP = 5


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    """The prompt's, then the generated ones."""
    logprobs: list[dict[int, float]]
    """For each token but the first, the likeliest candidates."""

    def gaps(self, model: Any) -> torch.Tensor:
        """The absolute difference for each candidate, with `model` reading the same tokens."""
        with torch.no_grad():
            expected = model(torch.tensor([self.tokens])).logits[0].float().log_softmax(-1)
        pairs = ((position, *pair) for position, top in enumerate(self.logprobs) for pair in top.items())
        return torch.tensor([abs(expected[position, token].item() - value) for position, token, value in pairs])


def ask(server: Server, prompt: str, new_tokens: int) -> Answer:
    """The prompt exercises prefill, and each further token a decode step."""
    choice = server.complete(
        prompt=prompt,
        max_tokens=new_tokens,
        temperature=0,
        ignore_eos=True,
        logprobs=_TOP,
        prompt_logprobs=_TOP,
        return_token_ids=True,
        return_tokens_as_token_ids=True,
    )
    read = [{int(token): entry["logprob"] for token, entry in top.items()} for top in choice["prompt_logprobs"][1:]]
    generated = [
        {int(token.removeprefix("token_id:")): value for token, value in top.items()}
        for top in choice["logprobs"]["top_logprobs"]
    ]
    return Answer(choice["prompt_token_ids"] + choice["token_ids"], read + generated)
