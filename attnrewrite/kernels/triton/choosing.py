"""Makes a launch plan, with a scheme and a tile for each pass: the first that builds, or under timing the fastest."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...runtime import faults, timings
from ...runtime.calls import Route
from ...runtime.constant_cache import is_capturing
from ...runtime.numbers import make_conditions
from ...runtime.plans import Buffer, LaunchPlan
from .architectures import architecture_of, new_draft
from .launch import KernelDraft, Launch
from .problem import Problem
from .scheme import Choice
from .shapes import Pass

log = logging.getLogger("attnrewrite")
latest_schemes: deque[str] = deque(maxlen=16)  # of the passes in the newest plans, for `doctor --test`


class NoTile(RuntimeError):
    pass


class Attempt(NamedTuple):
    problem: Problem
    choice: Choice
    outcome: Launch | Exception
    candidates: list[Choice]  # under `max-autotune`


class Chooser:
    """One try at a plan. A choice that fails is found out only when all kernels are built, and spoils the try."""

    def __init__(self, maker: PlanMaker, draft: KernelDraft, pinned: Mapping[Pass, Choice]) -> None:
        self.route, self.verdicts, self.draft = maker.route, maker.verdicts, draft
        self.architecture = architecture_of(draft.device)
        self._maker, self._pinned, self.attempts = maker, pinned, list[Attempt]()

    def can_add(self, problem: Problem) -> bool:
        return any(self._maker.choices(problem))

    def add(self, problem: Problem) -> None:
        pinned = self._pinned.get(problem.which) if not problem.only_if else None
        if (choice := pinned or next(self._maker.choices(problem), None)) is None:
            raise NoTile(f"no tile of attnrewrite's Triton kernel fits this GPU: {self._maker.last_rejection}")
        candidates = self._maker.candidates(problem) if self.route.tunes else []
        if candidates:
            make_conditions(problem.question)
        try:
            self.attempts.append(Attempt(problem, choice, choice.scheme.launch(problem, choice.tile), candidates))
        except Exception as error:
            self.attempts.append(Attempt(problem, choice, error, candidates))


class PlanMaker:
    """Makes the plans of one operator and route. `describe` takes a `Chooser` and the operator's arguments."""

    def __init__(self, route: Route, describe: Callable[..., Sequence[Buffer]]) -> None:
        self.route, self.describe = route, describe
        self.verdicts: dict[Hashable, bool] = {}
        self._rejected: set[Hashable] = set()
        self.last_rejection = ""

    def __call__(self, arguments: Sequence[Any], exact: bool) -> LaunchPlan:
        return self.best(arguments, exact)[0]

    def best(self, arguments: Sequence[Any], exact: bool) -> tuple[LaunchPlan, list[Attempt]]:
        plan, attempts = self.plan(arguments, {}, exact)
        if not self.route.tunes or is_capturing(arguments[0].device):
            return plan, attempts
        fastest = {
            x.problem.which: self._fastest(x.problem, x.candidates, arguments)
            for x in attempts
            if not x.problem.only_if
        }
        return self.plan(arguments, fastest, exact)

    def new_draft(self, arguments: Sequence[Any], exact: bool) -> KernelDraft:
        return new_draft(arguments, arguments[0].device, exact)

    def choices(self, problem: Problem) -> Iterator[Choice]:
        """From the best on, without those that have failed."""
        for scheme in architecture_of(problem.draft.device).schemes_of(problem):
            tile = None if _key(problem, scheme) in self._rejected else scheme.tile(problem)
            while tile:
                if _key(problem, choice := Choice(scheme, tile)) not in self._rejected:
                    yield choice
                tile = scheme.smaller(tile)

    def candidates(self, problem: Problem) -> list[Choice]:
        """What `max-autotune` times."""
        firsts = {x.scheme: x for x in reversed(list(self.choices(problem)))}
        others = (Choice(x.scheme, tile) for x in firsts.values() for tile in x.scheme.other_tiles(problem, x.tile))
        return list(dict.fromkeys([*reversed(firsts.values()), *others]))

    def plan(
        self, arguments: Sequence[Any], pinned: Mapping[Pass, Choice], exact: bool = True
    ) -> tuple[LaunchPlan, list[Attempt]]:
        """A pinned choice that fails raises."""
        while True:
            with self.new_draft(arguments, exact) as draft:
                results = self.describe(chooser := Chooser(self, draft, pinned), *draft.arguments)
            draft.build()
            errors = [x.outcome.error if isinstance(x.outcome, Launch) else x.outcome for x in chooser.attempts]
            if not any(errors):
                latest_schemes.extend(x.choice.scheme.name for x in chooser.attempts)
                return draft.plan(results), chooser.attempts
            for (problem, choice, *_), error in zip(chooser.attempts, errors, strict=True):
                if error and (choice is pinned.get(problem.which) or not self._reject(problem, choice, error)):
                    raise error

    def _reject(self, problem: Problem, choice: Choice, error: Exception) -> bool:
        """Whether another choice may do better."""
        if isinstance(error, faults.Rejected):
            log.info("the tile %s gives way: %s", choice, error)
            self._rejected.add(_key(problem, choice))
        elif choice.scheme.is_experimental and self.route.fallbacks and not faults.is_out_of_memory(error):
            faults.warn(f"the scheme `{choice.scheme.name}` of `triton`", "its next one", faults.cause_of(error))
            self._rejected.add(_key(problem, choice.scheme))
        else:
            return False
        self.last_rejection = faults.cause_of(error)
        return True

    def _fastest(self, problem: Problem, candidates: list[Choice], arguments: Sequence[Any]) -> Choice:
        """Each candidate is timed within the whole operator."""

        def ready(choice: Choice) -> Callable[[], object]:
            return partial(self.plan(arguments, {problem.which: choice})[0], *arguments)

        named = {str(x): x for x in candidates}
        steps = {name: partial(ready, x) for name, x in named.items()}
        return named[timings.fastest(problem.question, steps, problem.draft.device)]


def _key(problem: Problem, what: Hashable) -> Hashable:
    return problem.which, problem.variant, problem.draft.device, what
