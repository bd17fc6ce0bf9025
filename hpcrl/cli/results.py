"""This module holds the commands that make results from a run: `eval`, `export` and `record`."""

import contextlib
import enum
import math
import secrets
import statistics
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from hpcrl.cli import display
from hpcrl.cli import parameters as p
from hpcrl.config.loading import parse_overrides
from hpcrl.core.errors import HpcrlError, InputError, explained
from hpcrl.core.seeds import child_seed, stream
from hpcrl.results.experiments import run_names
from hpcrl.results.output import printable, require_kind
from hpcrl.store.rundir import RunDir


class Weights(enum.StrEnum):
    auto = "auto"
    best = "best"
    latest = "latest"


WeightsOption = Annotated[
    Weights, typer.Option(help="auto: the best if they met stop.eval_return, else the latest.")
]
At = Annotated[
    int | None,
    typer.Option(
        metavar="STEPS", parser=p.env_steps, help="Use the weights that were kept for these env steps."
    ),
]


def eval(
    run: p.Runs,
    episodes: Annotated[int, typer.Option(min=1, max=100_000, help="Episodes to play.")] = 10,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save an episode as an .mp4 or .gif.")
    ] = None,
    weights: WeightsOption = Weights.auto,
    at: At = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="The random seed of the episodes. Default: the run's own.")
    ] = None,
    player: Annotated[
        str | None, typer.Option(help="The league player to evaluate. Default: the league's mixture.")
    ] = None,
    opponent: Annotated[
        str | None, typer.Option(help="The opponent: a player's name, random, module:function, or a run.")
    ] = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Sample actions as in training. Default: act greedily.")
    ] = False,
    env: Annotated[str | None, typer.Option(metavar="NAME", help="Play this one of eval.envs.")] = None,
    settings: p.Set = None,
    json: p.Json = False,
) -> None:
    """Play episodes with the policy of a run or of each run in a sweep, or matches within a league."""
    runs, overrides = RunDir.find_all(run), parse_overrides(settings)  # before the slow import
    is_single = RunDir(run).exists()
    is_own = bool(video or env or overrides) or weights != Weights.auto or at is not None
    if is_own and (player or opponent):
        raise InputError(
            "--video, --weights, --at, --env and --set are for the run's own policy. Leave out --player "
            "and --opponent."
        )

    from hpcrl.results import evaluation
    from hpcrl.results.matches import play_matches
    from hpcrl.results.policy import Policy, Variant

    def evaluate(one: RunDir, name: str) -> dict[str, Any]:
        with explained(), contextlib.redirect_stdout(sys.stderr):
            own_seed = _episode_seed(one, seed, is_single=is_single)
            if player or opponent or (sample and not is_own and one.config().league):
                return play_matches(one, player, opponent or "random", episodes, own_seed, greedy=not sample)
            film = video and (video if is_single else _for_run(video, name))
            variant = Variant(env, overrides, sample)
            return evaluation.evaluate(Policy(one, weights.value, at), episodes, own_seed, variant, film)

    if is_single:
        result = evaluate(runs[0], "")
        display.print_json(result) if json else display.print_evaluation(result)
        return
    results, errors = [], []
    for one, name in zip(runs, run_names(runs), strict=True):
        try:
            results.append({"run_dir": str(one.path), **evaluate(one, name)})
        except HpcrlError as error:
            errors.append(error)
            print(printable(f"Left out {name}: {error}"), file=sys.stderr)
    if results:
        display.print_json(results) if json else display.print_evaluations(results)
    if errors:
        raise typer.Exit(1 if results or not isinstance(errors[0], InputError) else 2)


def _episode_seed(run: RunDir, seed: int | None, *, is_single: bool) -> int:
    """Returns the seed of a run's episodes. Runs of different seeds in one folder never share it."""
    if seed is None:
        return run.config().seed
    return seed if is_single else child_seed(stream(seed, "evaluation", run.config().seed))


def _for_run(path: Path, name: str) -> Path:
    """Returns the output file for one of several runs."""
    return path.with_name(f"{path.stem}-{name.replace('/', '-')}{path.suffix}")


def export(
    run: p.Runs,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A .csv, .safetensors, .pt2 or .onnx.")
    ],
    weights: WeightsOption = Weights.auto,
    at: At = None,
) -> None:
    """Write the metrics as CSV, or the policy as a weights file or a file that runs without hpcrl."""
    from hpcrl.results.metrics import write_csv

    runs = RunDir.find_all(run)
    if require_kind(output, (".csv", ".safetensors", ".pt2", ".onnx")) == ".csv":
        print(printable(f"Wrote {write_csv(runs, output):,} rows to {output}."))
        return

    from hpcrl.results.policy import Policy

    for name, policy in zip(run_names(runs), [Policy(one, weights.value, at) for one in runs], strict=True):
        path = output if RunDir(run).exists() else _for_run(output, name)
        policy.export(path)
        print(
            printable(f"Wrote the {policy.weights} weights, from {policy.env_steps:,} env steps, to {path}.")
        )


def record(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run directory or, with --policy, a config.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="A new HDF5 file.")],
    episodes: Annotated[int, typer.Option(min=1, max=10_000_000, help="Episodes to write.")] = 100,
    policy: Annotated[
        str | None, typer.Option(help="Use module:function or random in place of the run's policy.")
    ] = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Sample actions as in training. Default: act greedily.")
    ] = False,
    seed: Annotated[
        int | None, typer.Option(min=0, help="The random seed of the episodes. Default: a new one.")
    ] = None,
) -> None:
    """Record a policy's episodes as a dataset. If you interrupt it, the finished episodes are kept."""
    from hpcrl.results import recording

    if seed is None:
        seed = secrets.randbits(48)
        print(f"Recording with --seed {seed}.", flush=True)
    with explained():
        done = recording.record(run, output, episodes, script=policy, seed=seed, sample=sample)
    mean = f", with a mean return of {statistics.fmean(done.returns):.6g}" if done.returns else ""
    if unended := sum(map(math.isnan, done.returns)):
        mean = f". {unended:,} of them did not end and were cut off, so there is no mean return"
    print(printable(f"Wrote {len(done.returns):,} episodes and {done.steps:,} steps to {output}{mean}."))
    if done.interrupted:
        print(f"Interrupted before all {episodes:,} episodes were recorded.", file=sys.stderr)
        raise typer.Exit(1)
