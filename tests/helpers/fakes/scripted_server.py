"""A small HTTP server on loopback that answers as a test tells it to, and results to make reports from."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from vllm_kimi_plugin.hardware import GFX942
from vllm_kimi_plugin.tools.compare.command import SIDES, make_sides
from vllm_kimi_plugin.tools.compare.record import SavedResults
from vllm_kimi_plugin.tools.compare.report import make_report
from vllm_kimi_plugin.tools.compare.steps import plan_steps


@contextlib.contextmanager
def scripted(answer):
    """`answer(route, request)` gives a status and a body. Yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            status, body = answer(self.path, request)
            self.send_response(status)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_GET = do_POST = reply

        def log_message(self, *_arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def setup_of(*words):
    sides = make_sides(words or ["MODEL"], "", GFX942, has_aiter=True)
    facts = {"gpu": "made up", "dry_run": None, "versions": {"vllm": "0"}}
    return {**facts, **{name: side.describe() for name, side in sides.items()}}


def made_up_report(folder, throughputs, marks, text="4", workers=(8, 8)):
    """By side: the throughput for each number of users, and each question's mark. A side without any did not start."""
    users = sorted({count for side in throughputs for count in side})
    steps, record = plan_steps(users, 1024, 256, "sums", None), SavedResults.open(folder / "results.json", setup_of())
    for side, throughput, scores, gpus in zip(SIDES, throughputs, marks, workers, strict=True):
        if not throughput:
            record.save(side, "start", {"error": f"vllm serve did not start: {text}"})
            continue
        choice = {"kind": "MoE experts", "format": "int4", "backend": side, "kernel": "made-up", "why": text}
        facts = {"date": "2026-01-02", "max_model_len": 4096, "kv_cache_tokens": 1000}
        record.save(
            side, "server", {**facts, "gauges": {"choice": [choice], "active": [{"value": 1, "workers": gpus}]}}
        )
        for name in ("recall", "tool calls"):
            answer = {"question": "which?", "expected": "4", "answer": text, "right": bool(scores[0])}
            record.save(side, name, {"answers": [answer]})
        answers = {str(index): {"expected": "4", "answer": text} for index in range(len(scores))}
        record.save(
            side, "lm-eval sums", {"scores": {"sums": dict(zip(answers, scores, strict=True))}, "answers": answers}
        )
        for count, tokens in throughput.items():
            times = {f"{which}_ttft_ms": 50.0 * count for which in ("median", "p99")}
            times |= {f"{which}_tpot_ms": 1000 * count / tokens for which in ("median", "p99")}
            failed = {"failed": 3, "errors": {text: 3}} if count == 1000 else {"failed": 0, "errors": {}}
            row = {"users": count, "completed": 8, "output_throughput": tokens, **times, **failed}
            record.save(side, f"text 1024+256 x {count}", row)
            record.save(side, f"images 1024+256 x {count}", {"skipped": "no images"})
    return {"model": text, "lengths": {"input_len": 1024, "output_len": 256}, **make_report(record, steps)}
