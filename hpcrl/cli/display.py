"""This module holds the functions that format and print statuses, plans, results and progress."""

import contextlib
import datetime
import math
import shlex
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from hpcrl.core.errors import error_line
from hpcrl.placement import Plan
from hpcrl.platforms.run_status import Status
from hpcrl.results.output import printable, say
from hpcrl.store.files import to_json
from hpcrl.store.record import Progress

if TYPE_CHECKING:
    from hpcrl.checks.doctor.findings import Finding

_MAX_ROLES = 24
_MAX_COLUMNS = 4


def print_json(value: Any) -> None:
    sys.stdout.write(to_json(value).decode())


def quoted(path: str) -> str:
    """Returns the path quoted for a shell, and relative to the working directory if it lies inside it."""
    with contextlib.suppress(ValueError):
        path = str(Path(path).relative_to(Path.cwd()))
    return printable(shlex.quote(path))


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def duration(seconds: float) -> str:
    return str(datetime.timedelta(seconds=max(0, round(seconds))))


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def print_plan(plan: Plan) -> None:
    leaders = {group.aggregator for group in plan.groups}
    rows = [
        (s.name, s.host, s.port, s.cpus, s.gpu, "aggregator" if s.name in leaders else "") for s in plan.roles
    ]
    print_table([("ROLE", "HOST", "PORT", "CPUS", "GPU", ""), *rows])


def advice(status: Status) -> str | None:
    """Returns a hint on how to speed the run up, based on where its roles spend their time."""
    shares = status.time_shares
    if not shares or status.state == "failed":
        return None
    if any("discarded_share" in text for text in status.warnings):
        return "collectors throw steps away: see the warning"
    if shares.get("evaluating", 0.0) > 0.2:
        return "the learners wait for the evaluator: raise eval.every_steps, or lower eval.episodes"
    if shares["waiting"] > 0.2:
        if status.policy_lag is None:  # the run has no collectors
            return "the learners wait for the dataset: add ranks, or raise algo.epochs or algo.unroll_steps"
        if shares["collecting"] > 0.7:
            return "the learners wait for data: add collectors"
        key = "algo.max_lag" if status.replay_size is None else "algo.max_weights_age"
        return f"learners and collectors take turns: a higher {key} is faster, but each step teaches less"
    if shares["allreduce"] > 0.4:
        return "the ranks wait for each other: use fewer ranks or larger batches"
    if shares["saving"] > 0.2:
        return "saving is slow: raise checkpoint.every_seconds"
    return "the learners set the pace: add ranks or GPUs" + (
        ", or drop collectors" if shares["collecting"] < 0.4 and "stepping" not in shares else ""
    )


def print_status(status: Status) -> None:
    if status.state == "failed":
        say(f"{status.reason}\n")
    reason = f" ({status.reason})" if status.reason and status.state != "failed" else ""
    progress = f"{status.env_steps:,} env steps, {status.updates:,} updates in {duration(status.seconds)}"
    rows: list[tuple[str, object]] = [
        ("run", quoted(status.run_dir)),
        ("state", status.state + reason),
        ("progress", progress),
        ("return", f"{number(status.eval_return)} in evaluation, {number(status.train_return)} in training"),
    ]
    if status.state == "running":
        rows.append(("speed", f"{status.steps_per_second:,.0f} env steps/s"))
    if status.time_shares:
        shares = status.time_shares
        learners = ", ".join(
            f"{shares[name]:.0%} {name}"
            for name in ("learning", "stepping", "allreduce", "waiting", "evaluating", "saving")
            if name in shares
        )
        collectors = f"; collectors: {shares['collecting']:.0%} collecting" * ("stepping" not in shares)
        rows.append(("time", f"learners: {learners}{collectors}"))
        rows += [] if "stepping" in shares else [("policy lag", f"{number(status.policy_lag)} updates")]
        rows += [("for speed", hint)] if (hint := advice(status)) else []
    if status.turn_taking:
        rows.append(("envs", status.turn_taking))
    if status.replay_size is not None:
        rows.append(("replay", f"{status.replay_size:,} transitions"))
    if status.checkpoint_env_steps is not None:
        age = f", {duration(time.time() - status.checkpoint_time)} ago" if status.checkpoint_time else ""
        rows.append(("checkpoint", f"at {status.checkpoint_env_steps:,} env steps{age}"))
    rows += [
        (f"group {one.name}", f"{one.player}, at {Progress(one.env_steps, one.updates)}")
        for one in status.groups
        if one.player
    ]
    rows.append(("restarts", status.restarts))
    rows.append(("cost", f"{number(status.cpu_hours)} CPU hours, {number(status.gpu_hours)} GPU hours"))
    if status.job_ids:
        rows.append(("jobs", ", ".join(status.job_ids)))
    for one in status.incidents:
        times = f"{one.count} times, last " * (one.count > 1)
        rows.append(("incident", f"{one.text} ({times}{duration(time.time() - one.time)} ago)"))
    print_table(rows + [("WARNING", text) for text in status.warnings])
    if status.roles:
        shown = [(role.name, role.host, role.port, role.pid) for role in status.roles[:_MAX_ROLES]]
        print()
        print_table([("ROLE", "HOST", "PORT", "PID"), *shown])
        if len(status.roles) > _MAX_ROLES:
            print(f"and {len(status.roles) - _MAX_ROLES} more, which --json lists")


def print_statuses(statuses: Sequence[Status]) -> None:
    rows = [
        (
            quoted(one.run_dir),
            one.state,
            f"{one.env_steps:,}",
            number(one.eval_return),
            f"{one.steps_per_second:,.0f}",
            one.restarts,
            short_reason(one.reason),
        )
        for one in statuses
    ]
    header = ("RUN", "STATE", "ENV STEPS", "EVAL RETURN", "STEPS/S", "RESTARTS", "REASON")
    print_table([header, *rows] if rows else [["There are no runs under runs/. Give a run directory."]])


def print_standings(table: dict[str, Any]) -> None:
    """Prints a league's players by rating, with the win rate of up to four learning players against each."""
    learners = [player["name"] for player in table["players"] if not player["frozen"]][:_MAX_COLUMNS]
    rates = {
        (one["player"], one["opponent"]): f"{one['win_rate']:.0%} of {one['matches']:,}"
        for one in table["payoffs"]
    }
    rows = [
        (
            player["name"],
            player["role"] + (", learning" if not player["frozen"] else ""),
            f"{player['rating']:.0f}",
            player["periods"],
            player["parent"],
            f"{table['mixture'][player['name']]:.1%}" if player["name"] in table["mixture"] else None,
            *(rates.get((learner, player["name"])) for learner in learners),
        )
        for player in sorted(table["players"], key=lambda player: -player["rating"])
    ]
    header = "PLAYER", "ROLE", "RATING", "PERIODS", "PARENT", "MIXTURE"
    print_table([(*header, *(f"{one} WINS" for one in learners)), *rows])
    print(f"\n{table['periods']:,} periods have ended.")
    if table["exploitability"] is not None:
        print(f"The mixture's exploitability is {table['exploitability']:.4f}.")


def print_evaluation(result: dict[str, Any]) -> None:
    """Prints the result of `hpcrl eval` for one run."""
    if "seats" in result:
        _print_matches(result)
        return
    returns = result["returns"]
    score = f"Mean return {result['mean_return']:.6g} (from {min(returns):.6g} to {max(returns):.6g})"
    if math.isnan(result["mean_return"]):
        score = f"Reward per step {result['reward_per_step']:.6g}"
    print(
        f"{score} over {len(returns)} episodes, with the {result['weights']} weights, from "
        f"{result['env_steps']:,} env steps."
    )
    for key, mean in result["episode"].items():
        print(f"Mean {key} {mean:.6g}.")


def print_evaluations(results: Sequence[dict[str, Any]]) -> None:
    """Prints a row for each run that `hpcrl eval` played."""
    values = [
        {"MEAN RETURN": one["mean_return"]}
        | {key.upper(): one[key] for key in ("wins", "draws", "losses") if key in one}
        | one.get("episode", {})
        | ({"ENV STEPS": one["env_steps"]} if "env_steps" in one else {})
        for one in results
    ]
    columns = list(dict.fromkeys(key for one in values for key in one))
    rows = [
        (quoted(result["run_dir"]), *(number(one.get(key)) for key in columns))
        for result, one in zip(results, values, strict=True)
    ]
    print_table([("RUN", *columns), *rows])


def _print_matches(result: dict[str, Any]) -> None:
    """Prints the wins, draws and losses that `matches.play_matches` returned, for each seat and in total."""
    rows = [
        (seat, one["matches"], *(f"{one[key]:.1%}" for key in ("wins", "draws", "losses")))
        for seat, one in {**result["seats"], "all": result}.items()
    ]
    print_table([("SEAT", "MATCHES", "WINS", "DRAWS", "LOSSES"), *rows])
    print(f"Mean return {result['mean_return']:.6g}.")


def short_reason(reason: str) -> str:
    return printable(error_line(reason))[:80]


def summary(status: Status) -> str:
    outcome = f"{quoted(status.run_dir)}: {status.state} at {Progress(status.env_steps, status.updates)}"
    reason = printable(status.reason)
    return f"{reason}\n{outcome}." if status.state == "failed" else f"{outcome} ({reason})."


def report_and_exit(statuses: Sequence[Status], success: Sequence[str]) -> None:
    """Prints a summary of each run, and exits with 1 unless every run's state is in `success`."""
    for status in statuses:
        print(summary(status), file=sys.stdout if status.state in success else sys.stderr)
    if any(status.state not in success for status in statuses):
        raise typer.Exit(1)


def print_findings(findings: Sequence["Finding"]) -> None:
    rows = []
    for finding in findings:
        lines = [*finding.detail.splitlines(), *([f"-> {finding.fix}"] if finding.fix else [])]
        verdict = finding.verdict.upper() if finding.verdict == "failed" else finding.verdict
        rows += [(verdict, finding.check, lines[0]), *(("", "", line) for line in lines[1:])]
    print_table(rows)
