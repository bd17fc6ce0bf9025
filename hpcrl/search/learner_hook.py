"""The learner ranks' side of a trial that a scheduler compares with others."""

from pathlib import Path

import msgspec

from hpcrl.comm.messages import ControllerEvent, Orders, Settings, Stats
from hpcrl.config import Config
from hpcrl.runtime.learner.learner import Hook, Learner
from hpcrl.search.messages import SEARCH, Reached, Verdict
from hpcrl.search.schedulers import comparison_steps
from hpcrl.store.searches import snapshot_path


class MemberHook(Hook):
    """Gives a league's other learner groups the values that their trial has taken from another."""

    def before_iteration(self, learner: Learner) -> None:
        learner.take_settings(learner.ranks.broadcast(learner.coordinator.orders.settings, Settings))


class TrialHook(Hook):
    """Makes the ranks wait at each comparison, so that all trials are judged at the same env steps.

    They save before they ask, so a restart asks again and gets the same verdict.
    """

    def __init__(self, config: Config) -> None:
        every = comparison_steps(config)
        assert every and config.tune
        self._every = every
        self._is_in_population = config.tune.scheduler == "pbt"
        self._has_values = not self._is_in_population  # those that the trial has taken from others

    def before_iteration(self, learner: Learner) -> None:
        if not self._has_values:
            learner.consult_controllers(Stats())
            self._has_values = True
        if learner.has_just_passed(self._every):
            self._compare(learner, learner.trainer.env_steps // self._every)

    def _compare(self, learner: Learner, comparison: int) -> None:
        def verdict_in(orders: Orders) -> Verdict | None:
            verdict = msgspec.convert(orders.controllers.get(SEARCH), Verdict | None)
            return verdict if verdict and verdict.comparison == comparison else None

        learner.end_row_and_save()
        if self._is_in_population:
            learner.export_player(snapshot_path(learner.run, comparison))
        reached = Reached(comparison, learner.trainer.env_steps, learner.request_evaluation())
        verdict = learner.ask(ControllerEvent(SEARCH, reached), verdict_in, Verdict)
        if verdict.snapshot:
            learner.import_player(Path(verdict.snapshot))
            learner.consult_controllers(Stats())
