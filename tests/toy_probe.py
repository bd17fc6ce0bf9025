"""An algorithm that reports on its data."""

import numpy as np

from hpcrl.algos.sac import SAC


class Probe(SAC):
    """SAC without its arithmetic. It logs how many steps were random, and how old the acting weights were."""

    def explore(self, observation, memory, acting):
        decision, state = super().explore(observation, memory, acting)
        is_random = np.full(len(decision["action"]), acting.env_steps < self.config.warmup_steps)
        return decision | {"random": is_random}, state

    def prepare(self, trainer):
        super().prepare(trainer)
        self.random_steps = self.largest_lag = 0

    def learn(self, unrolls, trainer):
        new = unrolls.steps["random"][:, -self.config.unroll_steps :]
        self.random_steps += int(trainer.ranks.sum(np.array([int(new.sum())]))[0])
        self.largest_lag = max(self.largest_lag, trainer.updates - int(unrolls.origin["version"].min()))
        trainer.log(random_steps=self.random_steps, largest_lag=self.largest_lag)
        yield from [{}] * trainer.updates_due()
