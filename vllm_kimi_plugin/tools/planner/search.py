"""Choose among layouts: for some GPUs, or for some users. Memory decides, and speed only limits a replica's users."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import product
from math import ceil, inf
from typing import NamedTuple, Protocol

from vllm_kimi_plugin.errors import PluginError
from vllm_kimi_plugin.models.parts import Parallelism
from vllm_kimi_plugin.tools.planner.fit import MOST_GPUS, Fit, Serving
from vllm_kimi_plugin.tools.planner.layouts import GPUS_PER_NODE, Wanted

GPU_COUNTS = (1, 2, 4, *range(GPUS_PER_NODE, MOST_GPUS + 1, GPUS_PER_NODE))
_REPLICA_SIZES = (1, 2, 4, 8, 16, 32)
_BATCH_SIZES = (None, 8192, 4096, 2048)
"""The first is vLLM's default."""


class Estimator(Protocol):
    def obstacle(self, layout: Parallelism) -> str | None:
        """Why the model cannot be spread like that."""

    def widest_context(self, layout: Parallelism, serving: Serving) -> int:
        """The largest size of decode context parallelism that is worth trying."""

    def fewest_gpus(self) -> float:
        """Fewer could not even hold the weights."""

    def fit(self, parallelism: Parallelism, serving: Serving) -> Fit: ...


class Fleet(NamedTuple):
    """Describes a number of replicas that all have one layout."""

    fit: Fit
    serving: Serving
    replicas: int

    @classmethod
    def of(cls, users: int, fit: Fit, serving: Serving, each: int | None = None) -> "Fleet":
        """Return the replicas that these users need, if each takes so many, or else as many as it has room for."""
        return cls(fit, serving, ceil(users / (each or fit.users)))

    @property
    def gpus(self) -> int:
        return self.replicas * self.fit.parallelism.gpus


class Search(NamedTuple):
    """Tries the layouts that the user has left open, with one estimator and one set of options."""

    estimator: Estimator
    serving: Serving
    wanted: Wanted = Wanted()
    most_users: float = inf
    """For one replica, however much room it has."""
    fast_users: Callable[[Parallelism, Serving], int] | None = None
    """If a speed is asked for, this says how many users of one replica would get it."""

    def layouts(self, gpus: int) -> dict[Parallelism, bool]:
        """The best first, and whether each is recommended.

        Pipeline stages hold more cache than tensor parallelism does, but only one of them works on a request at a
        time. So they are recommended only once tensor parallelism is as wide as the model and a node allow.
        """
        legal = [layout for layout in self.wanted.layouts(gpus) if not self.estimator.obstacle(layout)]
        found = {}
        for layout in legal:
            is_shallow = layout.tensor == legal[0].tensor or (layout.pipeline == 1 and layout.tensor <= GPUS_PER_NODE)
            found[layout] = is_shallow
            if is_shallow and not self.wanted.context:
                found[layout._replace(context=self.estimator.widest_context(layout, self.serving))] = True
        return dict(sorted(found.items(), key=lambda item: (not item[1], item[0].data > 1)))

    def recommended(self, gpus: int) -> list[Parallelism]:
        return [layout for layout, is_recommended in self.layouts(gpus).items() if is_recommended]

    def _first_that_fits(self, layouts: Iterable[Parallelism]) -> Fit | None:
        fits = (self.estimator.fit(layout, self.serving) for layout in layouts)
        return next((fit for fit in fits if fit.fits), None)

    def best(self, gpus: int) -> Fit:
        """Return the first layout of that many GPUs that fits, or the very first if none does."""
        layouts, wanted = list(self.layouts(gpus)), self.wanted
        if not layouts:
            first = next(wanted.layouts(gpus), None)
            asked = Parallelism(wanted.tensor or 1, expert=wanted.expert, data=wanted.data or 1)
            reason = self.estimator.obstacle(first) if first else f"{asked} is no layout of {gpus} GPUs"
            raise PluginError(f"this model cannot be spread like that: {reason}")
        has_room = gpus >= self.estimator.fewest_gpus()
        return self._first_that_fits(layouts if has_room else ()) or self.estimator.fit(layouts[0], self.serving)

    def smallest(self, counts: Iterable[int] = GPU_COUNTS) -> Fit | None:
        least = self.estimator.fewest_gpus()
        return self._first_that_fits(layout for gpus in counts if gpus >= least for layout in self.recommended(gpus))

    def fleet_of(self, users: int, fit: Fit, serving: Serving) -> Fleet | None:
        """Return as many such replicas as the users need, or None if one does not do for a single user."""
        each = int(min(fit.users, self.most_users))
        if each and self.fast_users:
            each = min(each, self.fast_users(fit.parallelism, serving))
        return Fleet.of(users, fit, serving, each) if each else None

    def _fleet(self, users: int, layout: Parallelism, dtype: str | None, batch: int | None) -> Fleet | None:
        serving = self.serving._replace(kv_cache_dtype=dtype, max_num_batched_tokens=batch)
        return self.fleet_of(users, self.estimator.fit(layout, serving), serving)

    def _best_fleet(self, users: int, layouts: Sequence[Parallelism]) -> Fleet | None:
        """Among layouts of one size. An FP8 cache and a smaller batch are used only where they save a replica."""
        dtypes = (self.serving.kv_cache_dtype,) if self.serving.kv_cache_dtype else (None, "fp8")
        batch = self.serving.max_num_batched_tokens
        sequences = self.serving.max_num_seqs or 0
        batches = [batch] if batch else [size for size in _BATCH_SIZES if not size or size >= sequences]

        fleet_for = cache(partial(self._fleet, users))
        if self.fast_users:  # A smaller batch has more room but may be slower, so none can be ruled out unseen.
            tried = (fleet_for(layout, dtype, size) for dtype, size, layout in product(dtypes, batches, layouts))
            return min(filter(None, tried), key=lambda fleet: fleet.replicas, default=None)

        def roomiest(layout: Parallelism) -> Fleet | None:
            return next(filter(None, (fleet_for(layout, dtype, batches[-1]) for dtype in dtypes[::-1])), None)

        fleets = list(filter(None, map(roomiest, layouts)))
        fewest = min((fleet.replicas for fleet in fleets), default=0)
        tied = [fleet.fit.parallelism for fleet in fleets if fleet.replicas == fewest]

        def as_small(layout: Parallelism, dtype: str | None, size: int | None) -> Fleet | None:
            fleet = fleet_for(layout, dtype, size)
            return fleet if fleet and fleet.replicas <= fewest else None

        choices = (
            as_small(layout, dtype, size)
            for dtype in dtypes
            for size in batches
            for layout in tied
            if as_small(layout, dtype, batches[-1])
        )
        return next(filter(None, choices), None)

    def _fast_fleet(self, users: int, layouts: Sequence[Parallelism]) -> Fleet | None:
        """The model of speed is too coarse to rank layouts. So none, and no option, gets more users than the first."""
        assert self.fast_users
        if not (plainest := self._first_that_fits(layouts)):
            return self._best_fleet(users, layouts)
        layout = plainest.parallelism
        limited = self._replace(most_users=min(self.most_users, self.fast_users(layout, self.serving)))
        return limited._best_fleet(users, [one for one in layouts if one._replace(context=layout.context) == layout])

    def fleets(self, users: int, gpus: int | None = None) -> list[Fleet]:
        """The best for each size of replica, or for that one. The fewest GPUs come first, then the smaller replica."""
        found: list[Fleet] = []
        for size in [gpus] if gpus else GPU_COUNTS:
            if found and size >= found[0].gpus:
                break
            if size < self.estimator.fewest_gpus() or (found and size not in _REPLICA_SIZES):
                continue
            # Once the model fits, further stages would be there for their cache alone.
            layouts = [layout for layout in self.recommended(size) if layout.pipeline == 1 or not found]
            if fleet := (self._fast_fleet if self.fast_users else self._best_fleet)(users, layouts):
                found = sorted([*found, fleet], key=lambda fleet: fleet.gpus)
            if self.fast_users:  # The model of speed overrates expert parallelism, so that is only a last resort.
                found = [fleet for fleet in found if not fleet.fit.parallelism.expert] or found
        return found
