"""This module prints a search: its trials and its leader, and its progress in the foreground."""

import contextlib
import sys
from collections import Counter

import typer

from hpcrl.cli.display import number, print_table, quoted, short_reason
from hpcrl.config.changes import short_names
from hpcrl.config.credentials import hidden
from hpcrl.config.forms import shown
from hpcrl.core.errors import HpcrlError
from hpcrl.core.retry import Retry
from hpcrl.platforms.search_status import SearchStatus
from hpcrl.results.output import printable, say
from hpcrl.search.best_config import edited_copies, trial_in_best
from hpcrl.search.trials import Trial, read_trials, standing
from hpcrl.store.searches import SearchDir, has_identity

_PROGRESS_SECONDS = 1.0
_ENDED = ("completed", "pruned", "failed", "stopped")


def _text(value: object) -> str:
    value = shown(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _settings(trial: Trial) -> str:
    return printable(", ".join(f"{key}={_text(value)}" for key, value in hidden(trial.values).items()))


def _score(trial: Trial) -> str:
    return "NaN" if trial.is_nan else number(trial.score)


def _remark(trial: Trial) -> str:
    """Returns why the trial is in its state or, for a member of a population, whose weights it has taken."""
    exploits = trial.runs[0].trial.exploits
    if not all(has_identity(seed.run) for seed in trial.runs):
        return "run.json is lost, so only the search sees this run"
    if trial.state in ("completed", "running"):
        return "; ".join(f"from {one.parent} at {one.env_steps:,}" for one in exploits[-3:])
    reasons = [one.record.reason for one in trial.runs if one.record.state == trial.state]
    return short_reason(reasons[0] if reasons else trial.pruned or "")


def print_search(status: SearchStatus) -> None:
    names, leader = short_names(list(status.tune.space)), status.leader
    rows = [
        (
            f"{trial.number}{' *' * (trial is leader)}",
            trial.state,
            _score(trial),
            f"{trial.env_steps:,}",
            *(_text(hidden(trial.values[key], key)) for key in names),
            _remark(trial),
        )
        for trial in status.trials
    ]
    print_table(
        [
            (
                "TRIAL",
                "STATE",
                "SCORE",
                "ENV STEPS" + ", ALL SEEDS" * (status.tune.seeds > 1),
                *names.values(),
                "REASON",
            ),
            *rows,
        ]
    )
    counts = Counter(trial.state for trial in status.trials)
    tally = ", ".join(f"{count} {state}" for state, count in counts.items())
    state = "has failed" if status.state == "failed" else f"is {status.state}"
    print(f"\nThe search {state}. Of {status.tune.trials} trials: {tally or 'none has begun'}.")
    if leader:
        score = f"{status.metric} {number(leader.score)}"
        print(f"The leader is trial {leader.number}, with {score}: {_settings(leader)}.")
        print(*standing(leader, status.metric, number), sep="\n")
        if trial_in_best(status.search) == leader.number and status.state != "failed":
            print(f"  hpcrl run {quoted(str(status.search.best))}")
    for path in edited_copies(status.search):
        print(f"An earlier best.py, which may have your edits, is kept as {quoted(str(path))}.")
    if status.reason:
        say(status.reason, file=sys.stderr if status.state == "failed" else sys.stdout)


def report_and_exit(status: SearchStatus, success: tuple[str, ...]) -> None:
    print_search(status)
    if status.state not in success:
        raise typer.Exit(1)


class SearchProgress:
    """Prints a line whenever a trial of a search in the foreground begins or ends."""

    def __init__(self, search: SearchDir) -> None:
        self._search, self._readings = search, Retry(_PROGRESS_SECONDS)
        self._shown: dict[int, str] | None = None

    def show(self) -> None:
        if not self._readings.is_due():
            return
        with contextlib.suppress(OSError, HpcrlError):  # a closed terminal must not stop the search
            trials = read_trials(self._search, self._search.record().tune)
            if self._shown is None:
                print(f"Searching in {quoted(str(self._search.path))}. Ctrl-C saves and stops.", flush=True)
                self._shown = {trial.number: trial.state for trial in trials if trial.state in _ENDED}
            for trial in trials:
                state = trial.state if trial.state in _ENDED else "began"
                if self._shown.get(trial.number) != state:
                    self._shown[trial.number] = state
                    outcome = short_reason(_remark(trial)) if state == "failed" else f"score {_score(trial)}"
                    print(
                        f"Trial {trial.number} {state}: {_settings(trial) if state == 'began' else outcome}",
                        flush=True,
                    )
