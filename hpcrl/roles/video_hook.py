"""The evaluator's side of eval.video_every_steps: which evaluations are filmed, and where videos go."""

import logging
from collections.abc import Iterator

from hpcrl.comm.messages import Evaluation, Event, Warned
from hpcrl.config import Config
from hpcrl.core.errors import HpcrlError, Superseded, error_line
from hpcrl.envs import Envs
from hpcrl.roles.film_process import film_in_process
from hpcrl.runtime.evaluator import EvaluatorHook
from hpcrl.store.files import Fence
from hpcrl.store.rundir import RunDir
from hpcrl.store.videos import VideoFiles

log = logging.getLogger(__name__)

_MAX_FAILURES = 3  # in a row, as each may hold training up until its deadline


class VideoHook(EvaluatorHook):
    """Films the first evaluated weights from each multiple of eval.video_every_steps on."""

    def __init__(self, config: Config, envs: Envs, run: RunDir, fence: Fence) -> None:
        """The evaluator's `envs` are not filmed. They only give its `keep_alive`."""
        assert config.eval.video_every_steps
        self._every_steps = config.eval.video_every_steps
        self._config = config
        self._envs = envs
        self._files = VideoFiles(run, fence)
        self._fence = fence
        self._tried: list[int] = []  # env steps, so that a video that failed is not tried at each evaluation
        self._failures = 0

    def after_playing(self, order: Evaluation, weights: bytes) -> Iterator[Event]:
        if order.is_retest:
            return
        try:
            earlier = self._tried_before(order.env_steps)
            is_due = order.env_steps // self._every_steps > max(earlier, default=0) // self._every_steps
            if is_due and self._failures < _MAX_FAILURES:
                self._film(order.env_steps, weights)
                self._failures = 0
        except Superseded:
            raise
        except (HpcrlError, OSError) as error:
            log.warning("There is no video for %d env steps: %s", order.env_steps, error)
            yield Warned(f"A video of eval.video_every_steps failed: {error_line(str(error))}")
            self._failures += 1
            if self._failures == _MAX_FAILURES:
                yield Warned(
                    f"{_MAX_FAILURES} videos in a row have failed, so filming stops until a restart."
                )

    def _tried_before(self, env_steps: int) -> list[int]:
        self._files.roll_back(env_steps - 1)  # what was still being filmed when the learner rolled back
        self._tried = [steps for steps in {*self._tried, *self._files.steps()} if steps < env_steps]
        return self._tried

    def _film(self, env_steps: int, weights: bytes) -> None:
        self._tried.append(env_steps)
        video = film_in_process(
            self._config, weights, keep_alive=self._envs.keep_alive, scratch=self._fence.folder
        )
        self._files.write(env_steps, video)
