"""Decides how many shared jobs a set of runs gets, and how many runs each job trains at once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.placement.kubernetes import object_name
from hpcrl.platforms.scheduler import Submission
from hpcrl.store.identity import Packing, new_id


class Division(NamedTuple):
    """A set of shared jobs that is about to be queued."""

    packing: Packing
    jobs: int


def is_shared(submissions: Sequence[Submission], *, is_sweep: bool) -> bool:
    """Returns whether the runs go into shared jobs, whatever the site's limits are."""
    return is_sweep and any(one.runs_per_job > 1 or one.starts_trials for one in submissions)


def divide(submissions: Sequence[Submission], parallel: int | None = None) -> Division:
    """Returns the fewest jobs that can train the runs at once, or as many of them as a search allows."""
    config, most, runs = submissions[0].config, submissions[0].runs_per_job, len(submissions)
    if (is_search := submissions[0].starts_trials) and config.tune:
        runs = min(runs, config.tune.runs_at_once)
        jobs = math.ceil(runs / most)
        at_once = runs // jobs
    else:
        jobs = math.ceil(runs / min(most, parallel or most))
        at_once = math.ceil(runs / jobs)
    return Division(Packing(name=new_name(config), runs_at_once=at_once, is_search=is_search), jobs)


def new_name(config: Config) -> str:
    """Returns a name for a set of jobs that no others have."""
    return object_name(config.name, new_id())


def has_fixed_ports(config: Config) -> bool:
    return config.coordinator.port != "auto" or config.learner.port != "auto"


def require_free_ports(config: Config) -> None:
    if has_fixed_ports(config):
        raise InputError(
            'Runs on one node cannot share a port. Set coordinator.port and learner.port to "auto".'
        )
