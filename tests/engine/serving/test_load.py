"""Many requests at once, through the real server."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest

from tests.helpers.engine.engines import EXACT, served
from vllm_kimi_plugin.tools.demo.compare import ask

AT_ONCE = 64


def cancel(server, prompt):
    """Hang up on a long answer once it has begun."""
    body = json.dumps({"prompt": prompt, "max_tokens": 60, "ignore_eos": True, "stream": True})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    head += f"Content-Length: {len(body)}"
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port), timeout=900) as connection:
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        assert connection.recv(12) == b"HTTP/1.1 200"


def memory(server):
    process = psutil.Process(server.process.pid)
    return sum(one.memory_info().rss for one in (process, *process.children(recursive=True)))


@pytest.mark.parametrize(("count", "kernels"), [(1000, "reference"), (128, "interpreter")])
@pytest.mark.slow
def test_mixed_requests(tiny, count, kernels):
    pick, checkpoint = random.Random(0), tiny("int4")
    requests = [
        ("".join(pick.choices("abcdefgh ", k=pick.choice([1, 2, 5, 11, 37]))), pick.randint(1, 4), pick.random() < 0.1)
        for _ in range(count)
    ]
    arguments = [f"--max-num-seqs={AT_ONCE}", f"--kv-cache-memory-bytes={2**25}"]
    with (
        served(checkpoint.folder, *arguments, backend="w4a16", kernels=kernels) as server,
        ThreadPoolExecutor(AT_ONCE) as pool,
    ):
        answers, sizes = [], []
        for half in (requests[: count // 2], requests[count // 2 :]):
            answers += pool.map(lambda one: cancel(server, one[0]) if one[2] else ask(server, *one[:2]), half)
            sizes.append(memory(server))
        finished = [(request, answer) for request, answer in zip(requests, answers, strict=True) if answer]
        for request, answer in finished[:: len(finished) // 8]:
            assert ask(server, *request[:2]).logprobs == [pytest.approx(top, abs=EXACT) for top in answer.logprobs]
        assert "ERROR" not in server.log()
    assert 0.8 * count < len(finished) < count
    assert max(answer.gaps(checkpoint.model).max() for _, answer in finished) < EXACT
    assert sizes[1] - sizes[0] < 0.03 * sizes[0]
