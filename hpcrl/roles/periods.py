"""A learner group's side of a league: whose weights it holds, and for how long."""

from collections.abc import Callable

import msgspec

from hpcrl.agents import initial
from hpcrl.algos import Algorithm, Trainer
from hpcrl.comm.collective import Collective
from hpcrl.config import Config
from hpcrl.league.settings import with_settings
from hpcrl.league.state import Period
from hpcrl.models import load_arrays, to_arrays
from hpcrl.store import weights
from hpcrl.store.record import Stint
from hpcrl.store.rundir import RunDir


class Periods:
    """All ranks call each method together."""

    def __init__(
        self, run: RunDir, config: Config, algorithm: Algorithm, trainer: Trainer, ranks: Collective
    ) -> None:
        assert config.league
        self._run, self._config, self._steps = run, config, config.league.period_steps
        self._algorithm, self._trainer, self._ranks = algorithm, trainer, ranks
        self.current: Period | None = None  # unknown after a start, until the coordinator has been heard

    @property
    def is_over(self) -> bool:
        return self._trainer.env_steps - self._trainer.stint.period_began >= self._steps

    def follow(self, ordered: Period | None, serve: Callable[[int], None]) -> None:
        """Takes up what rank 0 has been ordered. `serve` is told its tenure."""
        period = msgspec.json.decode(self._ranks.broadcast(msgspec.json.encode(ordered)), type=Period | None)
        trainer, earlier, self.current = self._trainer, self.current, period
        if period is None or period == earlier:
            return
        stint = trainer.stint
        if period.tenure != stint.tenure:
            self._load(period.weights)
        trainer.stint = Stint(
            player=period.player,
            period=period.number,
            tenure=period.tenure,
            period_began=stint.period_began if period.number == stint.period else trainer.env_steps,
            tenure_began=stint.tenure_began if period.tenure == stint.tenure else trainer.env_steps,
        )
        serve(period.tenure)
        self._algorithm.config = with_settings(self._config, period.settings).algo
        trainer.use(self._algorithm.config)

    def _load(self, name: str | None) -> None:
        if name:
            arrays = weights.decode(self._run.read_weights(name))
        else:
            arrays = to_arrays(initial(self._config, self._algorithm.spec, self._run.code).model.state_dict())
        load_arrays(self._algorithm.model, arrays)
        self._trainer.forget_moments()
