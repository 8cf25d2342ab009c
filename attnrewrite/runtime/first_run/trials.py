"""Which launch plans are checked, and when. On a proven machine, and on the CPU, a plan stays as it is."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from .. import packages
from ..constant_cache import is_capturing
from ..gpus import gpu_of
from ..plans import LaunchPlan, LaunchPlans
from ..provider import Refusal
from .verdicts import WrongResult

log = logging.getLogger("attnrewrite")
PROVEN = {"sm_90": {(3, 6)}}  # the releases of Triton with which `make test-gpu` has passed on each architecture
# The calls that are checked until one tells something. Each layer of a model counts, so a warm-up on zeros takes many.
TRIES = frozenset([*range(1, 8), *(2**n for n in range(3, 13))])
# Takes the plan, its arguments and its results. It raises `WrongResult`, or says whether the call could have shown one.
Check = Callable[[LaunchPlan, Sequence[Any], Any], bool]

checks = 0  # how many this process has made
passed: set[Hashable] = set()
_wrong: dict[frozenset[Hashable], str] = {}
_calls: Counter[frozenset[Hashable]] = Counter()


def unproven(device: torch.device) -> str | None:
    """Words for the GPU and the release of Triton, unless we have run on those."""
    if (gpu := gpu_of(device)) is None:
        return None
    if isinstance(triton := packages.load("triton", "triton"), Refusal):
        return None if gpu.architecture in PROVEN else gpu.architecture
    is_proven = packages.release(triton.__version__)[:2] in PROVEN.get(gpu.architecture, ())
    return None if is_proven else f"{gpu.architecture} with Triton {triton.__version__}"


def forget() -> None:
    for record in (passed, _wrong, _calls):
        record.clear()


def on_trial(
    plan: LaunchPlan, kernels: Iterable[Hashable], device: torch.device, check: Check, reruns: bool = False
) -> LaunchPlan:
    """The plan itself, unless one of its kernels needs a check. A check that `reruns` the plan gets no results."""
    if not unproven(device):
        return plan
    trial = Trial(plan, frozenset((device, x) for x in kernels), device, check, reruns)
    return plan if trial.is_over else trial


class Trial:
    """A plan that checks its own results.

    A wrong one raises, which makes the next kernel stand in. If `when_wrong` is set, it refuses the call instead.
    """

    def __init__(
        self, plan: LaunchPlan, kernels: frozenset[Hashable], device: torch.device, check: Check, reruns: bool
    ) -> None:
        self.plan, self._kernels, self._device, self._check, self._reruns = plan, kernels, device, check, reruns
        self.when_over: Callable[[Trial], object] = bool
        self.when_wrong: Callable[[str], None] | None = None

    @property
    def is_over(self) -> bool:
        return self._kernels not in _wrong and (self._kernels <= passed or _calls[self._kernels] >= max(TRIES))

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self._run(*arguments)
        except WrongResult as error:
            if self.when_wrong is None:
                raise
            return self.when_wrong(str(error))

    def _run(self, *arguments: Any) -> Any:
        if (results := self.plan(*arguments)) is None:
            return None
        if self._kernels in _wrong:
            raise WrongResult(_wrong[self._kernels])
        if self.is_over:
            self.when_over(self)
            return results
        if is_capturing(self._device):
            return results
        _calls[self._kernels] = call = _calls[self._kernels] + 1
        if call not in TRIES:
            return results
        if self._reruns:
            results = None  # which makes room for those of the check
        self._judge(arguments, results, call)
        return self.plan(*arguments) if self._reruns else results

    def _judge(self, arguments: Sequence[Any], results: Any, call: int) -> None:
        """A check that cannot be made, as when memory is short, must not fail the call."""
        global checks
        checks += 1
        try:
            obstacle = "" if self._check(self.plan, arguments, results) else "its inputs could show no fault"
        except WrongResult as error:
            _wrong[self._kernels] = f"{error}, on {unproven(self._device)}"
            raise WrongResult(_wrong[self._kernels]) from None
        except Exception as error:
            obstacle = repr(error)
        if obstacle:
            level = logging.WARNING if call == max(TRIES) else logging.INFO
            log.log(level, "a new kernel is still unchecked after %d calls: %s", call, obstacle)
        else:
            passed.update(self._kernels)
            log.info("a new kernel agrees with the plain formula")


class TriedPlans(LaunchPlans):
    """Once a trial is over, the bare plan takes its place."""

    def add(self, plan: LaunchPlan) -> None:
        if isinstance(plan, Trial):
            plan.when_over = self._release
            plan = plan.plan if plan.is_over else plan
        super().add(plan)

    def _release(self, trial: Trial) -> None:
        self.plans = [trial.plan if x is trial else x for x in self.plans]
