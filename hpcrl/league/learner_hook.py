"""The learner ranks' side of a league."""

from pathlib import Path

import msgspec
import numpy as np

from hpcrl.comm.messages import ControllerEvent, Finished, Orders, Stats
from hpcrl.config import Config
from hpcrl.league.fielding import payoffs_in
from hpcrl.league.lineups import draw_lineup
from hpcrl.league.messages import LEAGUE, Matchups, PeriodEnded, Played, Turn
from hpcrl.league.state import Period
from hpcrl.learning.loading import initial
from hpcrl.learning.trainer import Trainer
from hpcrl.models import load_arrays, to_arrays
from hpcrl.runtime.learner.learner import Hook, Learner
from hpcrl.runtime.learner.snapshots import Snapshot
from hpcrl.store import weights
from hpcrl.store.record import PlayerState

_STEPS_PER_DRAW = 4096  # the fewest env steps between two draws for the lineup, as each loads a snapshot


class LeagueHook(Hook):
    """Makes the ranks train the player in the controller's orders, one period at a time.

    It sends a lineup to whoever plays the matches, and their results to the controller.
    """

    def __init__(self, config: Config) -> None:
        assert config.league
        self._config = config
        self._league = config.league
        self._period: Period | None = None  # None until the first order
        self._ended = 0  # the number of the last period that this process has ended
        self._results = Stats()  # of this rank's matches, which the controller has not heard yet
        # Only rank 0's orders count, as they reach each rank at another time.
        self._order: object = None
        self._turn: Turn | None = None  # the latest
        self._drawn: tuple[tuple[Turn, int], str] | None = None  # what the lineup came from, and the lineup

    def on_private_stats(self, stats: Stats) -> None:
        self._results.merge(stats)

    def on_report(self, learner: Learner, *, ends_row: bool) -> None:
        # Ratings depend on how matches are grouped, and only the rows follow the steps and not the clock.
        if ends_row or not self._config.deterministic:
            self._tell_results(learner)

    def steps_left(self, learner: Learner) -> float:
        trainer = learner.trainer
        return trainer.player_state.period_began + self._league.period_steps - trainer.env_steps

    def allows_evaluation(self, learner: Learner) -> bool:
        return learner.trainer.player_state.player == self._league.learners[0]

    def stored_player(self, learner: Learner) -> Path | None:
        first = self._league.learners[0]
        paths = learner.run.player_state(first).parent.glob(f"{first}-*.safetensors")
        return max(paths, key=lambda path: int(path.stem.rpartition("-")[2]), default=None)

    def after_iteration(self, learner: Learner) -> None:
        if self._period is None:
            period = learner.ranks.broadcast(self._next_period(learner.coordinator.orders), Period | None)
            if period:
                self._begin(learner, period)
        self._end_if_due(learner)

    def before_iteration(self, learner: Learner) -> None:
        while not self._is_in_period(learner):
            learner.coordinator.made_progress = True  # waiting for a period is no start without progress
            self._begin(learner, learner.ask(None, self._next_period, Period))
            self._end_if_due(learner)
        learner.set_players(learner.ranks.broadcast("" if learner.ranks.rank else self._lineup(learner), str))

    def before_last_save(self, learner: Learner, finished: Finished) -> None:
        self._tell_results(learner)
        if finished.cause == "budget":
            self._end_if_due(learner)

    def _read(self, orders: Orders) -> None:
        order = orders.controllers.get(LEAGUE)
        if order and order is not self._order:
            self._order = order
            self._turn = msgspec.convert(order, Turn)

    def _next_period(self, orders: Orders) -> Period | None:
        self._read(orders)
        return self._turn.period if self._turn and self._turn.period.number != self._ended else None

    def _is_in_period(self, learner: Learner) -> bool:
        return self._period is not None and self.steps_left(learner) > 0

    def _lineup(self, learner: Learner) -> str:
        """Returns the `Matchups` of the next iteration, as JSON."""
        self._read(learner.coordinator.orders)
        turn, trainer = self._turn, learner.trainer
        assert turn
        draws = trainer.env_steps // max(trainer.cadence.iteration_steps, _STEPS_PER_DRAW)
        if not self._drawn or self._drawn[0] != (turn, draws):
            player, size = turn.period.player, self._league.cache_size
            lineup = draw_lineup(turn.opponents, player, size, self._config.seed, draws)
            matchups = Matchups(player, turn.period.player_version, lineup)
            self._drawn = (turn, draws), msgspec.json.encode(matchups).decode()
        return self._drawn[1]

    def _tell_results(self, learner: Learner) -> None:
        payoffs = payoffs_in(learner.over_ranks(self._results))
        self._results = Stats()
        if payoffs:
            state = learner.trainer.player_state
            learner.tell(ControllerEvent(LEAGUE, Played(state.player, state.player_version, payoffs)))

    def _end_if_due(self, learner: Learner) -> None:
        """Stores the player, saves and tells the controller, if the period has had all its steps.

        A group that restarts before the controller has the event ends the period again.
        """
        period = self._period
        if self._is_in_period(learner) or period is None or self._ended == period.number:
            return
        self._ended = period.number
        learner.write_weights(learner.run.snapshot(period.snapshot))
        if len(self._league.learners) > 1:  # another player may have the group next
            learner.write_snapshot(_state_path(learner, period, 0))
            if learner.ranks.rank == 0:
                learner.fence.remove(_state_path(learner, period, 2))
        learner.request_evaluation()  # before another player or a restart replaces the weights
        learner.end_row_and_save()  # so that no row mixes two players
        learner.tell(ControllerEvent(LEAGUE, PeriodEnded(period.number, learner.trainer.own_steps)))

    def _begin(self, learner: Learner, period: Period) -> None:
        self._period = period
        trainer = learner.trainer
        state = trainer.player_state
        is_swap = period.player_version != state.player_version
        if is_swap:
            learner.load(self._player(learner, period))
            learner.clear_replays()  # or these weights would learn from the steps of others
        trainer.player_state = PlayerState(
            player=period.player,
            period=period.number,
            player_version=period.player_version,
            period_began=state.period_began if period.number == state.period else trainer.env_steps,
            player_began=trainer.env_steps if is_swap else state.player_began,
            earlier_steps=period.earlier_steps,
        )
        learner.override_settings(period.settings)

    def _player(self, learner: Learner, period: Period) -> Snapshot:
        """Returns the player as its last period left it. If it restarts, all but its weights are new."""
        path = _state_path(learner, period, 1)
        has_state = period.weights == path.stem and learner.fence.do(path, path.exists)
        if learner.ranks.max(np.array([has_state], np.int8))[0]:  # NFS may not show the file to all yet
            return learner.read_snapshot(path)
        algorithm = initial(self._config, learner.algorithm.spec, learner.run.code)
        if period.weights:
            load_arrays(algorithm.model, weights.decode(learner.run.read_weights(period.weights)))
        trainer = Trainer(self._config, learner.ranks, learner.trainer.device)
        trainer.prepare(algorithm)
        return Snapshot(to_arrays(algorithm.model.state_dict()), trainer.state(all_arrays=True))


def _state_path(learner: Learner, period: Period, periods_ago: int) -> Path:
    """Returns the file of the player's whole state at the end of this period, or of an earlier one."""
    number = int(period.snapshot.rpartition("-")[2]) - periods_ago
    return learner.run.player_state(f"{period.player}-{number}")
