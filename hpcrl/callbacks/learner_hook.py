"""The learner ranks' side of callbacks."""

import json

from hpcrl.callbacks.state import CALLBACKS
from hpcrl.comm.messages import Settings, Stats
from hpcrl.placement import MAIN_GROUP
from hpcrl.runtime.learner.learner import Hook, Learner

_PENDING_STATS = "iteration"  # its name among a checkpoint's states


class CallbackHook(Hook):
    """Tells the callbacks of each iteration, and waits for what they set."""

    def __init__(self) -> None:
        self._stats = Stats()  # that the callbacks have not heard yet

    def restore(self, learner: Learner, states: dict[str, str]) -> None:
        if learner.ranks.rank == 0:
            self._stats.merge(json.loads(states.get(_PENDING_STATS, "{}")))

    def on_stats(self, stats: Stats) -> None:
        self._stats.merge(stats)

    def after_iteration(self, learner: Learner) -> None:
        learner.settle_metrics()
        learner.consult_controllers(learner.over_ranks(self._stats))
        self._stats = Stats()

    def states(self, learner: Learner) -> dict[str, str]:
        return {_PENDING_STATS: json.dumps(learner.over_ranks(self._stats))}


class FollowingHook(Hook):
    """Gives a league's other learner groups what callbacks have set, as they hear only the first group."""

    def before_iteration(self, learner: Learner) -> None:
        settings = learner.ask(
            None, lambda orders: orders.settings if orders.controllers.get(CALLBACKS) else None, Settings
        )
        learner.take_settings(settings)


def callback_hook(group: str) -> Hook:
    return CallbackHook() if group == MAIN_GROUP else FollowingHook()
