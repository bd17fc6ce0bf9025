"""Checks a search's space, and draws and perturbs values with Optuna's samplers."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hpcrl.config import Config
from hpcrl.config.changes import defines_experiment
from hpcrl.config.loading import load
from hpcrl.config.nested_keys import place
from hpcrl.config.settings import with_settings
from hpcrl.config.tune import Dimension, Range, TuneConfig
from hpcrl.core.errors import InputError, require
from hpcrl.core.seeds import child_seed, stream
from hpcrl.search.trials import Trial
from hpcrl.store.searches import Values

_NOT_SEARCHED = ("name", "seed", "init_from")
_ALSO_SEARCHED = ("collector.envs", "learner.envs")
_SIZING = ("algo.", "collector.", "learner.", "league.")  # the sections from which a job's size follows
_MAX_CHOICES = 1000  # of one key, as each is checked before a search begins
_DRAWS = 100  # for a valid combination
_LEAST_VALID = 0.15  # share of the draws
_DIGITS = 6
_RESAMPLE_CHANCE = 0.25
_FACTOR, _SHIFT = 1.25, 0.1  # of a perturbation on a log scale, and as a share of any other range


def optuna() -> Any:
    library = require("optuna", "tune", "A search")
    library.logging.set_verbosity(library.logging.ERROR)
    return library


def probes(base: Mapping[str, Any]) -> list[tuple[Values, Config]]:
    """Returns valid combinations that together have each choice and each end of each range.

    Raises InputError if one of those is valid in no combination, or cannot be searched.
    """
    tune = TuneConfig.model_validate(base["tune"])
    for key, dimension in tune.space.items():
        if (count := len(_extremes(dimension))) > _MAX_CHOICES:
            raise InputError(
                f"tune.space: {key} has {count:,} choices, and the limit is {_MAX_CHOICES:,}. Give fewer, or "
                "a range as dict(low=..., high=...)."
            )
        if key in _NOT_SEARCHED or not (defines_experiment(key) or key in _ALSO_SEARCHED):
            raise InputError(
                f"tune.space: {key} cannot be searched. Choose keys of algo, model, env, league or "
                "callbacks, or collector.envs or learner.envs. For several seeds, set tune.seeds."
            )
    rng = np.random.default_rng(0)
    found: list[tuple[Values, Config]] = []
    extremes = {key: _extremes(dimension) for key, dimension in tune.space.items()}
    for key, values in extremes.items():
        for value in values:
            if not any(repr(known[key]) == repr(value) for known, _ in found):
                others = [
                    {one: its[rng.integers(len(its))] for one, its in extremes.items()} for _ in range(_DRAWS)
                ]
                found.append(_first_valid(base, [one | {key: value} for one in others], f"{key}={value!r}"))
    return found


def largest_trial(trial: Config) -> Config:
    """Returns a trial's config with each searched count, such as of envs, at its highest valid value."""
    for key, dimension in trial.tune.space.items() if trial.tune else ():
        counts = [value for value in _extremes(dimension) if type(value) is int]
        for count in sorted(counts, reverse=True) if key.startswith(_SIZING) else ():
            with contextlib.suppress(InputError):
                trial = load(trial.model_dump(), {key: count})
                break
    return trial


def require_mostly_valid(base: Mapping[str, Any]) -> None:
    """Raises InputError if so few draws are valid that a search could run out of tries."""
    tune = TuneConfig.model_validate(base["tune"])
    study, faults = optuna().create_study(sampler=optuna().samplers.RandomSampler(seed=0)), []
    for _ in range(_DRAWS):
        try:
            load(base, _ask_study(tune, study))
        except InputError as error:
            faults.append(str(error))
    if len(faults) > (1 - _LEAST_VALID) * _DRAWS:
        raise InputError(
            f"{min(faults, key=len)}\n(in tune.space, where {len(faults)} of {_DRAWS} draws are not valid)"
        )


def _extremes(dimension: Dimension) -> list[Any]:
    return [dimension.low, dimension.high] if isinstance(dimension, Range) else dimension


def _first_valid(base: Mapping[str, Any], candidates: Sequence[Values], what: str) -> tuple[Values, Config]:
    faults = []
    for values in candidates:
        try:
            return values, load(base, values)
        except InputError as error:
            faults.append(str(error))
    raise InputError(f"{min(faults, key=len)}\n(in tune.space, while looking for a valid trial with {what})")


def typed_space(tune: TuneConfig, configs: Sequence[Config]) -> dict[str, Any]:
    """Returns the space with each range's ends as ints if the `configs` hold its key so, else as floats."""
    space = tune.model_dump()["space"]
    for key, dimension in tune.space.items():
        if isinstance(dimension, Range):
            held = [holder[name] for holder, name in (place(one.model_dump(), key) for one in configs)]
            kind = int if all(isinstance(one, int) for one in held) else float
            space[key] |= {"low": kind(dimension.low), "high": kind(dimension.high)}
    return space


def require_perturbable(config: Config) -> None:
    """Raises InputError if the space has a value that a run cannot change to in mid-run."""
    assert config.tune
    for key, dimension in config.tune.space.items():
        try:
            if not key.startswith("algo."):
                raise InputError("It is not a key of algo.")
            for value in _extremes(dimension):
                with_settings(config, algo_settings({key: value}))
        except InputError as error:
            cause = str(error).removesuffix(" Start a new run for that.").partition(" Stop the run")[0]
            raise InputError(
                f'tune.space: scheduler="pbt" changes values in mid-run, which {key} does not allow. {cause} '
                'Leave it out, or use "asha".'
            ) from None


def algo_settings(values: Values) -> dict[str, Any]:
    return {key.removeprefix("algo."): value for key, value in values.items()}


def draw(base: Mapping[str, Any], number: int, trials: Sequence[Trial]) -> Values:
    """Returns valid values for trial `number`, given the trials so far. It avoids repeating one."""
    tune = TuneConfig.model_validate(base["tune"])
    samplers, rng = optuna().samplers, stream(base.get("seed", 0), "search", number)
    tried, valid = [repr(trial.runs[0].trial.values) for trial in trials], []
    for attempt in range(_DRAWS):
        # A sampler that favours an invalid or a tried combination would offer it for ever.
        if tune.sampler == "tpe" and tune.scheduler != "pbt" and not attempt:
            values = _ask(tune, samplers.TPESampler(seed=_seed(rng), constant_liar=True), trials)
        else:
            values = _ask(tune, samplers.RandomSampler(seed=_seed(rng)))
        if _is_valid(lambda one: load(base, one), values):
            valid.append(values)
            if repr(values) not in tried:
                return values
    if not valid:
        raise InputError(f"tune.space gave no valid config in {_DRAWS} draws. Narrow its ranges.")
    return valid[0]


def _is_valid(check: Callable[[Values], object], values: Values) -> bool:
    try:
        check(values)
    except InputError:
        return False
    return True


def _seed(rng: np.random.Generator) -> int:
    return child_seed(rng) % 2**32


def _ask(tune: TuneConfig, sampler: Any, trials: Sequence[Trial] = ()) -> Values:
    """Asks a study that is built for this one question, as the run directories are the only state."""
    study = optuna().create_study(direction=tune.direction, sampler=sampler)
    study.add_trials(_history(tune, trials))
    return _ask_study(tune, study)


def _ask_study(tune: TuneConfig, study: Any) -> Values:
    drawn = study.ask(_distributions(tune)).params
    return {
        key: _within(one, drawn[key]) if isinstance(one, Range) else one[drawn[key]]
        for key, one in tune.space.items()
    }


def _distributions(tune: TuneConfig) -> dict[str, Any]:
    return {key: _distribution(dimension) for key, dimension in tune.space.items()}


def _distribution(dimension: Dimension) -> Any:
    kinds = optuna().distributions
    if not isinstance(dimension, Range):  # by index, as Optuna takes no list or dict as a choice
        return kinds.CategoricalDistribution(range(len(dimension)))
    kind = kinds.IntDistribution if dimension.is_whole else kinds.FloatDistribution
    return kind(dimension.low, dimension.high, log=dimension.log)


def _history(tune: TuneConfig, trials: Sequence[Trial]) -> Iterator[Any]:
    """Yields the trials as Optuna's. A failed or NaN one counts as pruned at once, so its like is avoided."""
    library, distributions = optuna().trial, _distributions(tune)
    for trial in trials:
        params = {
            key: value if isinstance(one := tune.space[key], Range) else one.index(value)
            for key, value in trial.values.items()
        }
        state, value, scores = library.TrialState.RUNNING, None, {}
        if trial.is_nan or trial.state == "failed":  # without scores, or a late end would rank high
            state = library.TrialState.PRUNED
        elif trial.state == "completed" and trial.score is not None:
            state, value = library.TrialState.COMPLETE, trial.score
        elif trial.state == "pruned":
            state = library.TrialState.PRUNED
            last = min(len(seed.trial.scores) for seed in trial.runs)
            scores = {last: trial.score_at(last)} if last and trial.score_at(last) is not None else {}
        yield library.create_trial(
            state=state, value=value, params=params, distributions=distributions, intermediate_values=scores
        )


def _within(dimension: Range, value: float) -> float:
    """Returns the value in the range, and short enough to read in a config."""
    value = round(value) if dimension.is_whole else float(f"{value:.{_DIGITS}g}")
    return min(max(value, dimension.low), dimension.high)


def perturbed(config: Config, values: Values, rng: np.random.Generator) -> Values:
    """Returns valid values near a leader's. Each is drawn anew with a chance of a quarter."""
    tune = config.tune
    assert tune
    for _ in range(_DRAWS):
        fresh = _ask(tune, optuna().samplers.RandomSampler(seed=_seed(rng)))
        new = {
            key: fresh[key]
            if rng.random() < _RESAMPLE_CHANCE
            else _moved(one, values[key], rng.random() < 0.5)
            for key, one in tune.space.items()
        }
        if _is_valid(lambda one: with_settings(config, algo_settings(one)), new):
            return new
    return values


def _moved(dimension: Dimension, value: Any, up: bool) -> Any:
    step = 1 if up else -1
    if not isinstance(dimension, Range):
        return dimension[min(max(dimension.index(value) + step, 0), len(dimension) - 1)]
    moved = (
        value * _FACTOR**step if dimension.log else value + step * _SHIFT * (dimension.high - dimension.low)
    )
    return _within(dimension, (math.ceil if up else math.floor)(moved) if dimension.is_whole else moved)
