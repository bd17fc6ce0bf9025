"""This module holds the result of `hpcrl eval` for one run."""

import math
import sys
from pathlib import Path
from typing import Any

from hpcrl.results.policy import Policy, Variant
from hpcrl.rollout.episodes import UNENDED, summarize


def evaluate(
    policy: Policy, episodes: int, seed: int, variant: Variant, video: Path | None
) -> dict[str, Any]:
    """Plays episodes with the policy, and returns what `hpcrl eval --json` prints."""
    if video:
        policy.film(video, seed, env=variant.env, overrides=variant.overrides, sample=variant.sample)
    played = policy.play(episodes, seed, variant)
    means = summarize(played)
    if math.isnan(means["return"]):
        print(f"WARNING: {UNENDED}", file=sys.stderr)
    return {
        "mean_return": means["return"],
        "returns": [episode.score for episode in played],
        "episode_steps": means["episode_steps"],
        "reward_per_step": means["reward_per_step"],
        "episode": {
            name.removeprefix("episode/"): mean for name, mean in means.items() if name.startswith("episode/")
        },
        "weights": policy.weights,
        "env_steps": policy.env_steps,
    }
