"""This module holds the learner rank of a league run."""

from hpcrl.algos.loading import initial
from hpcrl.comm.messages import ControllerEvent, Finished
from hpcrl.config.settings import with_settings
from hpcrl.league.messages import LEAGUE, PeriodEnded
from hpcrl.league.state import Period
from hpcrl.models import load_arrays, to_arrays
from hpcrl.runtime.learner.learner import Learner
from hpcrl.store import weights
from hpcrl.store.record import PlayerState


class LeagueLearner(Learner):
    """A learner rank that trains the player in the controller's orders, one period at a time."""

    _period: Period | None = None  # None until the first order, and while the group has no period
    _ended = 0  # the number of the last period that this process has ended

    @property
    def _is_evaluated(self) -> bool:
        """Returns whether to evaluate the current player. Only the first learning player is evaluated."""
        assert self._config.league
        return super()._is_evaluated and self.trainer.player_state.player == self._config.league.learners[0]

    @property
    def _is_in_period(self) -> bool:
        assert self._config.league
        steps = self.trainer.env_steps - self.trainer.player_state.period_began
        return self._period is not None and steps < self._config.league.period_steps

    def _before_iteration(self) -> None:
        if self._period is None:
            self._take_order()
        self._end_period()
        super()._before_iteration()
        while not self._is_in_period:
            # Waiting for a period must not count as a start without progress.
            self._coordinator.made_progress |= self._period is None
            self._idle()
            self._take_order()
            self._end_period()

    def _before_last_save(self, finished: Finished) -> None:
        if finished.cause == "budget":
            self._end_period()

    def _end_period(self) -> None:
        """Writes the snapshot, saves and tells the controller, if the period has had all its steps.

        A group that restarts before the controller has the event ends the period again.
        """
        if self._is_in_period or self._period is None or self._ended == self._period.number:
            return
        self._ended, arrays = self._period.number, self._checkpointer.model_arrays()
        if self._ranks.rank == 0:
            data = weights.encode(arrays, self._checkpointer.metadata(self._progress))
            self._fence.write(self._run.snapshot(self._period.snapshot), data)
        self._request_evaluation()  # before another player or a restart replaces the weights
        self._report(ends_row=True)  # so that no row mixes two players
        self._save()
        self._aggregator.tell(ControllerEvent(LEAGUE, PeriodEnded(self._ended)))

    def _take_order(self) -> None:
        """Broadcasts rank 0's ordered period to all ranks, and applies its weights and settings."""
        order = self._coordinator.orders.controllers.get(LEAGUE)
        earlier, self._period = self._period, self._ranks.broadcast(order, Period | None)
        if (period := self._period) is None or period == earlier:
            return
        trainer, state = self.trainer, self.trainer.player_state
        if is_swap := period.player_version != state.player_version:
            self._load(period.weights)
        trainer.player_state = PlayerState(
            player=period.player,
            period=period.number,
            player_version=period.player_version,
            period_began=state.period_began if period.number == state.period else trainer.env_steps,
            player_began=trainer.env_steps if is_swap else state.player_began,
        )
        trainer.set_config(with_settings(self._config, period.settings).algo)

    def _load(self, name: str | None) -> None:
        """Loads the named weights, or the run's initial ones for None, and resets the optimisers."""
        if name:
            arrays = weights.decode(self._run.read_weights(name))
        else:
            arrays = to_arrays(initial(self._config, self.algorithm.spec, self._run.code).model.state_dict())
        load_arrays(self.algorithm.model, arrays)
        self.trainer.registry.reset_optimizers()
