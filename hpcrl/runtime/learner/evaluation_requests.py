"""Hands a learner group's weights to the evaluator, and tells when training must wait for it."""

from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import EvaluationDue, Orders
from hpcrl.config import Config
from hpcrl.runtime.learner.aggregator import Aggregator
from hpcrl.runtime.learner.checkpointer import Checkpointer
from hpcrl.store import weights
from hpcrl.store.evaluations import EvaluationFiles
from hpcrl.store.record import Progress


class EvaluationRequests:
    """One rank's part in requesting evaluations. All ranks call each method together."""

    def __init__(
        self,
        config: Config,
        ranks: Collective,
        aggregator: Aggregator,
        checkpointer: Checkpointer,
        files: EvaluationFiles,
    ) -> None:
        self._config = config
        self._ranks = ranks
        self._aggregator = aggregator
        self._checkpointer = checkpointer
        self._files = files
        self.latest = self._previous = -1  # the env steps of the last two requests

    def roll_back(self, env_steps: int) -> list[int]:
        """Deletes the weights that are newer than the checkpoint, and returns the env steps of the others."""
        if self._ranks.rank == 0:
            self._files.roll_back(env_steps)
        return self._ranks.broadcast(None if self._ranks.rank else self._files.steps(), list[int])

    def announce(self, env_steps: int) -> None:
        """Tells the coordinator of stored weights. It ignores those that have been evaluated."""
        self._previous, self.latest = self.latest, env_steps
        self._aggregator.tell(EvaluationDue(env_steps))

    def request(self, progress: Progress) -> None:
        """Stores the whole model for the evaluator, unless that has been done at this step."""
        if progress.env_steps <= self.latest:
            return
        arrays = self._checkpointer.model_arrays()
        if self._ranks.rank == 0:
            self._files.write(
                progress.env_steps, weights.encode(arrays, self._checkpointer.metadata(progress))
            )
        self.announce(progress.env_steps)

    def is_ahead(self, orders: Orders) -> bool:
        """Returns whether training must pause. It may be one evaluation ahead, so that few weights wait.

        A deterministic run may not be ahead, so that stop.eval_return always ends it at the same update.
        """
        return orders.evaluated_steps < (self.latest if self._config.deterministic else self._previous)
