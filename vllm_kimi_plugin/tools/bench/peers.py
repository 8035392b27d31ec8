"""What `bench` and `tune` race the plugin's kernels against."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

from vllm_kimi_plugin.kernels.shapes import Shape

if TYPE_CHECKING:
    from vllm_kimi_plugin.tuning.timing.problem import Problem
    from vllm_kimi_plugin.tuning.timing.race import Contender

SOURCES = ("vllm", "humming", "none")


def installed_source() -> str:
    return next((name for name in SOURCES[:-1] if find_spec(name)), "none")


@contextmanager
def open_peers(
    source: str, device: str, all_kernels: bool, defaults: Mapping[tuple[str, Shape], str] | None = None
) -> Iterator[Callable[["Problem"], list["Contender"]]]:
    """Yield a function that returns the kernels which ours are timed against on a problem.

    With `all_kernels`, it adds those of vLLM's that `auto` never chooses. `defaults` has `auto`'s choices by layer.
    """
    if source == "vllm":
        from vllm_kimi_plugin.integration.measure.stock_peers import lone_engine, stock_peers
        from vllm_kimi_plugin.tools.bench.other_peers import every_peer

        def usual_peers(problem: "Problem") -> list["Contender"]:
            return stock_peers(problem, (), (defaults or {}).get((problem.format.name, problem.shape)))

        with lone_engine(device):
            yield every_peer if all_kernels else usual_peers
    elif source == "humming":
        from vllm_kimi_plugin.tools.bench.humming import humming_peers

        yield humming_peers
    else:
        yield lambda _problem: []
