"""The real engine in the dry run: in this process, or behind `vllm serve`."""

import contextlib
import gc
import multiprocessing
import os
import re
from dataclasses import dataclass
from unittest import mock

import pytest

from vllm_kimi_plugin.tools.demo.compare import Answer
from vllm_kimi_plugin.tools.gauges import choices_in
from vllm_kimi_plugin.tools.server import serve

PROMPT = "Keep it 4-bit."
EXACT = 1e-4
_CHOICE = re.compile(
    r"vllm-kimi: (?P<kind>[\w ]+): format=(?P<format>\S+) "
    r"backend=(?P<backend>\S+) kernel=(?P<kernel>.+?) \((?P<why>.*)\)"
)


def parse_choices(log):
    """For the tests of the log itself."""
    return [match.groupdict() for match in _CHOICE.finditer(log)]


def settings_for(gpu="mi300x", backend="", kernels="", **variables):
    return {"VLLM_KIMI_DRY_RUN": gpu, "VLLM_KIMI_BACKEND": backend, "VLLM_KIMI_DRY_RUN_KERNELS": kernels, **variables}


def served(folder, *arguments, start_method="fork", **settings):
    """A forked worker need not import vLLM again."""
    variables = settings_for(**settings, VLLM_WORKER_MULTIPROC_METHOD=start_method)
    return serve(folder, ["--dtype=float32", "--max-model-len=128", *arguments], variables)


def backends(choices):
    return {(choice["kind"], choice["format"], choice["backend"]) for choice in choices}


@dataclass
class Engine:
    llm: object
    records: list

    @property
    def model(self):
        return self.llm.apply_model(lambda model: model)[0]

    def log(self):
        return "\n".join(f"{record.levelname} {record.getMessage()}" for record in self.records)

    def gauges(self):
        from vllm_kimi_plugin.integration.patches.gauges import worker_gauges

        return worker_gauges()

    def choices(self):
        return choices_in(self.gauges())

    def ask(self, prompt=PROMPT, new_tokens=2):
        from vllm import SamplingParams

        sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=5, prompt_logprobs=5)
        [result] = self.llm.generate(prompt, sampling, use_tqdm=False)
        tops = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
        tokens = [*result.prompt_token_ids, *result.outputs[0].token_ids]
        return Answer(tokens, [{token: entry.logprob for token, entry in top.items()} for top in tops])


@contextlib.contextmanager
def engine(folder, options=None, **settings):
    """`options` are vLLM's; `settings` are as in `settings_for`."""
    with mock.patch.dict(os.environ), pytest.MonkeyPatch.context() as patch:
        for name, value in settings_for(**settings, VLLM_ENABLE_V1_MULTIPROCESSING="0").items():
            patch.setenv(name, value)
        # This frees the previous engine. It is quick, because what survives is frozen and not looked at again.
        if not multiprocessing.parent_process():  # In a fork, freeing the parent's engine hangs.
            gc.collect()
        gc.freeze()
        # vLLM would freeze this engine too, and it collects nine times in an engine's life to measure GPU memory.
        for name in ("collect", "freeze", "unfreeze"):
            patch.setattr(gc, name, lambda *_generation: 0)
        from vllm import LLM, envs
        from vllm.distributed import cleanup_dist_env_and_memory

        import vllm_kimi_plugin

        vllm_kimi_plugin.register()
        from vllm_kimi_plugin.integration import decisions

        # As in a new worker.
        envs.disable_envs_cache()
        # A filter, because vLLM drops the handlers when it sets up its logging.
        records = []
        patch.setattr(decisions.logger, "filters", [lambda record: records.append(record) or True])
        options = {"dtype": "float32", "max_model_len": 128, "kv_cache_memory_bytes": 2**24, **(options or {})}
        try:
            llm = LLM(str(folder), **options)
        except BaseException:
            cleanup_dist_env_and_memory()
            raise
        try:
            yield Engine(llm, records)
        finally:
            llm.llm_engine.engine_core.shutdown()


OURS = {"KimiMoEMethod", "KimiLinearMethod"}


def quantized_layers(model):
    return [module for module in model.modules() if type(getattr(module, "quant_method", None)).__name__ in OURS]


def engine_config(folder, *flags):
    from vllm.model_executor.models import registry

    from vllm_kimi_plugin.tools.rehearsal import command

    scratch = folder.parent / "scratch"
    scratch.mkdir(exist_ok=True)
    os.environ["VLLM_CACHE_ROOT"] = str(scratch)
    registry._run_in_subprocess = lambda inspect: inspect()
    return command.engine_config(command.parse([str(folder), *map(str, flags)]), scratch)
