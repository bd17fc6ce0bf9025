"""Holds the learner rank of a trial that a scheduler compares with others."""

from pathlib import Path

from hpcrl.comm.messages import ControllerEvent
from hpcrl.models import load_arrays
from hpcrl.runtime.learner.learner import Learner
from hpcrl.search.messages import SEARCH, Reached, Verdict
from hpcrl.search.schedulers import comparison_steps
from hpcrl.store import weights
from hpcrl.store.files import await_path
from hpcrl.store.searches import snapshot_path

_MODEL, _TRAINER = "model/", "trainer/"  # the prefixes of a snapshot's arrays


class TrialLearner(Learner):
    """A learner rank that waits at each comparison, so that all trials are judged at the same env steps.

    It saves before it asks, so a restart asks again and gets the same verdict.
    """

    @property
    def _is_in_population(self) -> bool:
        return bool(self._config.tune and self._config.tune.scheduler == "pbt")

    @property
    def _tells_of_iterations(self) -> bool:
        return super()._tells_of_iterations or self._is_in_population  # the answer brings the settings

    def _before_iteration(self) -> None:
        super()._before_iteration()
        every = comparison_steps(self._config)
        assert every
        if self._has_just_passed(every):
            self._compare(self.trainer.env_steps // every)

    def _compare(self, comparison: int) -> None:
        self._report(ends_row=True)
        self._save()
        if self._is_in_population:
            self._write_snapshot(comparison)
        self._request_evaluation()
        self._aggregator.tell(ControllerEvent(SEARCH, Reached(comparison, self.trainer.env_steps)))
        while True:
            verdict = self._ranks.broadcast(self._coordinator.orders.controllers.get(SEARCH), Verdict | None)
            if verdict and verdict.comparison == comparison:
                break
            self._idle()
        if verdict.snapshot:
            self._load_snapshot(Path(verdict.snapshot))
            self._await_controllers()

    def _write_snapshot(self, comparison: int) -> None:
        parts = {_MODEL: self._checkpointer.model_arrays(), _TRAINER: self.trainer.state()}
        if self._ranks.rank == 0:
            arrays = {prefix + name: one for prefix, part in parts.items() for name, one in part.items()}
            data = weights.encode(arrays, self._checkpointer.metadata(self._progress))
            self._fence.write(snapshot_path(self._run, comparison), data)

    def _load_snapshot(self, path: Path) -> None:
        arrays = weights.decode(self._fence.do(path, await_path(path).read_bytes))
        model, trainer = (
            {name.removeprefix(prefix): one for name, one in arrays.items() if name.startswith(prefix)}
            for prefix in (_MODEL, _TRAINER)
        )
        load_arrays(self.algorithm.model, model)
        self.trainer.load(trainer)
