"""Decides which weights the evaluator plays next."""

from hpcrl.comm.messages import Evaluated, Evaluation
from hpcrl.runtime.coordinator.progress_log import ProgressLog


class EvaluationQueue:
    """The evaluations of one attempt of the main learner group, which are made one at a time, oldest first.

    If evaluations can steer the run, the last one may owe its place to luck. Its weights then get a retest on
    new episodes before the run completes.
    """

    def __init__(self, log: ProgressLog, attempt: int, *, retests: bool) -> None:
        self._log = log
        self._attempt = attempt
        self._retests = retests
        self._due: list[int] = []  # the env steps of the latest evaluated weights, and of those that wait
        self._is_closed = False

    def add(self, env_steps: int) -> None:
        self._due = [steps for steps in (*self._due, env_steps) if steps >= self._log.evaluated_steps]

    def close(self) -> None:
        """Makes no further evaluation, as the last one has ended the run.

        How far training had gone on by then depends on timing, and the curve must not.
        """
        self._is_closed = True

    def next(self, *, is_ending: bool) -> Evaluation | None:
        """Returns what the evaluator must do now. `is_ending` says that the run is about to complete."""
        last = self._log.evaluated_steps
        waiting = [steps for steps in self._due if steps > last]
        if waiting and not self._is_closed:
            return Evaluation(self._attempt, waiting[0])
        if is_ending and self._retests and last in self._due and not self._log.is_retested:
            return Evaluation(self._attempt, last, is_retest=True)
        return None

    def expects(self, result: Evaluated) -> bool:
        """Returns false for a result that came before, or whose weights a restart has rolled back."""
        return result.order == self.next(is_ending=True)
