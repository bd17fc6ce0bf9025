"""This module sorts runs into tasks and methods, and gives those short names.

Runs are one method on one task only if they differ in nothing but their seed and where they ran.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from hpcrl.config.changes import defines_experiment, flat, short_names
from hpcrl.config.credentials import hidden
from hpcrl.config.env import is_atari
from hpcrl.config.forms import shown
from hpcrl.config.references import CONFIG_MODULE
from hpcrl.config.schedule import Schedule
from hpcrl.config.schema import MAIN_GROUP
from hpcrl.core.errors import InputError
from hpcrl.results.env_code import env_code
from hpcrl.results.experiments import (
    HISTORY,
    affects_learning,
    history,
    meaning_keys,
    settings_of,
    shown_name,
)
from hpcrl.results.output import printable
from hpcrl.results.tracks import Track, own_track, tracks_of
from hpcrl.results.variants import true_labels
from hpcrl.spaces.spec import is_within
from hpcrl.store.metrics import read_rows
from hpcrl.store.migrations import FIRST_EPISODE_STEPS
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import read_trial

T = TypeVar("T")

_REWARD_WRAPPER = re.compile(r"gymnasium\.[\w.]+:[\w.]*(Reward|TimeLimit)")
_TRAINING_ONLY = ("env.kwargs.episodic_life", "env.kwargs.reward_clipping")  # they leave Atari's scores alone
_MISSING = "(default)"
_TRAINED_ON = "trained_on"  # a setting of a method, beside the config's
_OF_MEMORY = ("model.memory", "model.recurrent")
# A run stores its defaults too. These keys have one that follows other keys.
_FOLLOWERS = {
    "model.critic_hidden": ("model.hidden",),
    "model.recurrent": ("model.memory",),
    "algo.burn_in_steps": _OF_MEMORY,
    "algo.unroll_steps": _OF_MEMORY,
    "algo.temperature": ("algo.scale_rewards",),
}


class Cell(NamedTuple):
    """The runs of one method on one task. Their seeds differ, as repeats would not be independent."""

    method: str
    task: str
    tracks: list[Track]

    @property
    def runs(self) -> list[RunDir]:
        return [track.run for track in self.tracks]


class Comparison(NamedTuple):
    """Runs by method and task. Both lists are in the order in which to show them."""

    methods: list[str]
    tasks: list[str]
    cells: list[Cell]
    notes: list[str]  # on the runs that were left out, and on what the short names hide

    def only(self, cells: list[Cell]) -> "Comparison":
        """Returns the comparison of some of the cells."""
        methods = [method for method in self.methods if any(cell.method == method for cell in cells)]
        tasks = [task for task in self.tasks if any(cell.task == task for cell in cells)]
        return Comparison(methods, tasks, cells, self.notes)


class _Group(NamedTuple):
    task: str
    settings: dict[str, str]  # all that may name its method
    tracks: list[Track]


def compare(
    runs: Sequence[RunDir],
    labels: Sequence[str] = (),
    task_keys: Sequence[str] = (),
    *,
    metric: str = "eval/return",
    score_keys: Sequence[str] = (),
    eval_envs: bool = False,
    pool_code: bool = False,
) -> Comparison:
    """Sorts the runs. `labels` has texts of the form OLD=NEW, and `task_keys` say what makes a task.

    `score_keys` are further keys on which seeds must agree, because of how they are to be scored. With
    `eval_envs`, a run's tasks are its eval.envs, if it has any. With `pool_code`, runs may differ in code.
    """
    tracks = tracks_of(runs, eval_envs)
    meaning = [*meaning_keys(metric), *_keys_of_entries(tracks)]
    # This is decided for each env, and not for each run, or one method's seeds could be different tasks.
    cut_envs = {track.config.env.label for track in tracks if _may_have_been_cut(track)}
    pooled = {"code": "any", "env.code": "any"} if pool_code else {}
    trained_on = _training_envs(tracks, [key for key in meaning if key not in pooled])
    settings = [
        _settings(track, cut_envs) | pooled | {_TRAINED_ON: trained_on.get(track.run, "each task")}
        for track in tracks
    ]
    for key in task_keys:
        if not any(is_within(name, key) for its in settings for name in its):
            raise InputError(
                f"--task-key {key} is not a key of these runs' configs, such as env.kwargs.size."
            )

    def is_task(key: str) -> bool:
        if task_keys:
            return is_within(key, *task_keys) or (key == "env.code" and is_task("env.factory"))
        return is_within(key, *meaning) and key not in _TRAINING_ONLY

    tasks = _task_names([{key: value for key, value in one.items() if is_task(key)} for one in settings])
    others = [{key: value for key, value in its.items() if not is_task(key)} for its in settings]
    groups = _groups(tracks, tasks, others, [*meaning, *score_keys])
    cells, notes = [], []
    repeats: set[RunDir] = set()
    trials = [group for group in groups if group.settings["tune.trial"] != "None"]
    methods = _by_version(_methods([group for group in groups if group not in trials]))
    for method, members in [*_trials(trials), *methods]:
        for group in members:
            seeds = _split(group.tracks, lambda track: track.config.seed).values()
            kept = [max(same, key=_how_far) for same in seeds]
            cells.append(Cell(method, group.task, kept))
            for run in [track.run for track in group.tracks if track not in kept]:
                name = shown_name(run, f"{run.path.parent.name}/{run.path.name}")
                if run not in repeats:  # it may have several tasks
                    notes.append(f"Left out {name}, which repeats another run's seed.")
                repeats.add(run)
        if keys := [
            key for key in _varying([one.settings for one in members]) if key not in ("name", *HISTORY)
        ]:
            notes.append(f"{method} differs between tasks in {', '.join(keys)}.")
    for task, its_groups in _split(groups, lambda group: group.task).items():
        if len(_by(its_groups, "env.wrappers")) > 1:
            notes.append(
                f"The methods on {task} differ in env.wrappers. If those change the rewards, make them "
                "part of the task with --task-key env."
            )
    return _relabelled(cells, list(dict.fromkeys(tasks)), labels, notes)


def _keys_of_entries(tracks: list[Track]) -> list[str]:
    """Returns the keys that the tracks' entries of eval.envs set. Even a wrapper then makes a task."""
    keys = {f"env.{key}" for track in tracks if track.entry for key in track.config.eval.envs[track.entry]}
    return sorted(filter(defines_experiment, keys - {"env.train_wrappers"}))


def _training_envs(tracks: list[Track], meaning: list[str]) -> dict[RunDir, str]:
    """Names the env that each run trained on, if its tasks are other envs. It is then part of the method."""
    runs = list(dict.fromkeys(track.run for track in tracks if track.entry))
    keys = [key for key in meaning if is_within(key, "env")]
    settings = [
        {key: value for key, value in _settings(own_track(run), set()).items() if is_within(key, *keys)}
        for run in runs
    ]
    return dict(zip(runs, _task_names(settings), strict=True))


def _how_far(track: Track) -> tuple[bool, int]:
    record = track.run.record()
    return record.state == "completed", record.main.progress.env_steps


def _settings(track: Track, cut_envs: set[str]) -> dict[str, str]:
    """Returns the track's config keys and its run's history, with values as short text.

    The first release's limit on an evaluation episode counts only for the envs in `cut_envs`.
    """
    config = track.config
    data = settings_of(track)
    for key, value in data["algo"].items():
        if isinstance(value, dict) and value.keys() == Schedule.model_fields.keys():
            data["algo"][key] = Schedule.model_construct(**value)
    data["env"]["return_weights"] = config.return_weights
    if data["eval"]["max_episode_steps"] == FIRST_EPISODE_STEPS and config.env.label not in cut_envs:
        data["eval"]["max_episode_steps"] = None
    if not is_atari(config.env.id):  # then 0 is the default
        data["eval"]["epsilon"] = data["eval"]["epsilon"] or None
    data["env"]["code"] = env_code(track).digest
    data["env"]["reward_wrappers"] = [
        wrapper for wrapper in data["env"]["wrappers"] if _REWARD_WRAPPER.fullmatch(wrapper["name"])
    ]
    values = flat(data) | history(track.run)
    return {printable(key): printable(_text(value)) for key, value in values.items()}


def _may_have_been_cut(track: Track) -> bool:
    """Returns whether any evaluation was long enough for an episode to reach the first release's limit."""
    settings = track.config.eval
    if settings.max_episode_steps != FIRST_EPISODE_STEPS:
        return False
    rows = [row for row in read_rows(track.run.metrics, MAIN_GROUP) if row["kind"] != "train"]
    longest_mean = max((row.get(f"{track.prefix}episode_steps") or 0 for row in rows), default=0)
    return longest_mean * settings.episodes >= FIRST_EPISODE_STEPS


def _text(value: Any) -> str:
    if isinstance(value, list) and all(
        isinstance(one, dict) and one.keys() == {"name", "kwargs"} for one in value
    ):
        calls = [_text(one["name"]) + f"({_pairs(one['kwargs'])})" * bool(one["kwargs"]) for one in value]
        return " + ".join(calls) or "none"
    return str(shown(value)).removeprefix(f"{CONFIG_MODULE}:")


def _pairs(values: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {shown(value)}" for key, value in values.items())


def _varying(settings: Sequence[dict[str, str]]) -> list[str]:
    keys = dict.fromkeys(key for one in settings for key in one)
    return [key for key in keys if len({one.get(key) for one in settings}) > 1]


def _split(items: Iterable[T], by: Callable[[T], Any]) -> dict[Any, list[T]]:
    parts = defaultdict(list)
    for item in items:
        parts[by(item)].append(item)
    return parts


def _task_names(settings: list[dict[str, str]]) -> list[str]:
    """Returns each run's task: its env, and the other keys that differ among the runs of that env."""
    names = [[one.pop(key) for key in ("env.id", "env.factory") if key in one] for one in settings]
    envs = ["".join(name for name in pair if name != "None") for pair in names]
    short = {env: env.rpartition(":")[2] for env in envs}
    short = short if len(set(short.values())) == len(short) else {env: env for env in envs}
    varying = {
        env: _varying([one for one, its in zip(settings, envs, strict=True) if its == env]) for env in short
    }
    tasks = []
    for env, one in zip(envs, settings, strict=True):
        own = _pairs({name: one.get(key, _MISSING) for key, name in short_names(varying[env]).items()})
        tasks.append(", ".join(filter(None, [short[env], own])) or "all")
    return tasks


def _groups(
    tracks: list[Track], tasks: list[str], settings: list[dict[str, str]], further_keys: Sequence[str]
) -> list[_Group]:
    """Returns the sets of tracks that are seeds of one experiment. They also agree on `further_keys`."""

    def split(counted: list[dict[str, str]]) -> dict[Any, list[int]]:
        own = [sorted(item for item in its.items() if item[0] != "seed") for its in counted]
        return _split(range(len(tracks)), lambda index: (tasks[index], tuple(own[index])))

    def defining(track: Track, its: dict[str, str]) -> dict[str, str]:
        matters, always = affects_learning(track.run), [*HISTORY, _TRAINED_ON, "tune.trial", *further_keys]
        return {key: value for key, value in its.items() if matters(key) or is_within(key, *always)}

    # A run that trained on other nodes is still one of its group. Only if a seed repeats were such keys
    # swept.
    parts = split(list(map(defining, tracks, settings)))
    if any(len({settings[index].get("seed") for index in part}) < len(part) for part in parts.values()):
        parts = split(settings)
    return [_Group(task, dict(own), [tracks[index] for index in part]) for (task, own), part in parts.items()]


def _clashes(groups: Sequence[_Group]) -> int:
    """Returns how many of the groups share their task with an earlier one."""
    return len(groups) - len({group.task for group in groups})


def _by(groups: Sequence[_Group], key: str) -> dict[str, list[_Group]]:
    return _split(groups, lambda group: group.settings.get(key, _MISSING))


def _trials(groups: list[_Group]) -> list[tuple[str, list[_Group]]]:
    """Names each trial of a search by its number and all its values, as no single key sets it apart."""
    has_several = len({group.tracks[0].run.path.parent for group in groups}) > 1
    methods = []
    for group in groups:
        trial = read_trial(run := group.tracks[0].run)
        assert trial
        values = hidden(trial.values_before())
        short = {name: values[key] for key, name in short_names(list(values)).items()}
        name = f"{run.path.parent.name} " * has_several + f"trial {trial.number}"
        when = "at the end " if trial.exploits else ""
        methods.append((printable(f"{name}, {when}{_pairs(short)}"), [group]))
    return methods


def _methods(groups: list[_Group]) -> list[tuple[str, list[_Group]]]:
    """Returns each method's name and its groups, of which no two share a task.

    The name begins with the config's name if some task has all the names, and else with the algorithm's. It
    goes on with as few settings as tell methods apart.
    """
    names = _by(groups, "name")
    has_all = any(
        len(_by(part, "name")) == len(names) for part in _split(groups, lambda one: one.task).values()
    )
    methods = []
    for name, named in names.items() if has_all else [("", groups)]:
        algorithms = _by(named, "algo.name")
        for algorithm, part in algorithms.items():
            head = (
                [name]
                if name and len(algorithms) == 1
                else [algorithm, f"name = {name}" * bool(name and len(names) > 1)]
            )
            leaves = _told_apart(part, {})
            short = short_names(sorted({key for own, _ in leaves for key in own}))
            # Where all runs share the head, their settings say enough.
            is_alone = len(part) == len(groups) and not short.keys() <= set(HISTORY)
            for own, members in leaves:
                tail = _pairs({short[key]: value for key, value in own.items()})
                methods.append((", ".join(filter(None, [*([] if is_alone else head), tail])), members))
    return methods


def _by_version(methods: list[tuple[str, list[_Group]]]) -> list[tuple[str, list[_Group]]]:
    """Splits each method whose env was edited between its runs. Two versions of an env are no suite."""
    result = []
    for name, groups in methods:
        envs = {env_code(group.tracks[0]) for group in groups}
        versions = _by(groups, "code")
        if len({env.source for env in envs}) < len(envs) and len(versions) > 1:
            result += [(f"{name}, code = {code}", part) for code, part in versions.items()]
        else:
            result.append((name, groups))
    return result


def _told_apart(groups: list[_Group], so_far: dict[str, str]) -> list[tuple[dict[str, str], list[_Group]]]:
    """Splits the groups by one key after another, until no part has a task twice."""
    if not _clashes(groups):
        return [(so_far, groups)]

    def merit(key: str) -> tuple[bool, bool, int, int]:
        parts = _by(groups, key).values()
        left = sum(map(_clashes, parts))
        # A grid is named by its axes, and not by a key that follows from them, such as the name.
        return left == _clashes(groups), key in ("name", *HISTORY) or _follows(groups, key), len(parts), left

    key = min(_varying([group.settings for group in groups]), key=merit)
    parts = sorted(_by(groups, key).items(), key=lambda part: _numerically(part[0]))
    return [leaf for value, part in parts for leaf in _told_apart(part, so_far | {key: value})]


def _follows(groups: list[_Group], key: str) -> bool:
    """Returns whether the groups differ in the key only where they differ in one that its default follows."""
    return any(
        all(len(_by(part, key)) == 1 for part in _by(groups, source).values())
        for source in _FOLLOWERS.get(key, ())
    )


def _numerically(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return 0.0


def _relabelled(cells: list[Cell], tasks: list[str], labels: Sequence[str], notes: list[str]) -> Comparison:
    """Applies the labels. What they name comes first, in their order."""
    by_method = _split(cells, lambda cell: cell.method).items()
    shown = true_labels({method: [cell.tracks[0].config for cell in its] for method, its in by_method})
    cells = [cell._replace(method=shown[cell.method]) for cell in cells]
    methods, new = list(shown.values()), {}
    known_as = {name: name for name in methods + tasks} | shown  # a method needs no brackets
    for label in map(printable, labels):
        cuts = [
            (label[:at].replace(" ", ""), label[at + 1 :].strip())
            for at, one in enumerate(label)
            if one == "="
        ]
        found = [
            (old, rest)
            for start, rest in cuts
            for name, old in known_as.items()
            if name.replace(" ", "") == start
        ]
        if not found or not found[-1][1]:
            known = "".join(f"\n  {name}" for name in methods + tasks)
            raise InputError(f"--label {label!r} must be OLD=NEW, where OLD is one of these:{known}")
        new[found[-1][0]] = found[-1][1]
    cells = [Cell(new.get(method, method), new.get(task, task), tracks) for method, task, tracks in cells]
    for (method, task), same in _split(cells, lambda cell: cell[:2]).items():
        if same[1:]:
            raise InputError(
                f"{same[0].runs[0].path} and {same[1].runs[0].path} are different experiments, but both "
                f"would be {method!r} on {task!r}. Give them different labels."
            )
    methods, tasks = (
        list(dict.fromkeys(new.get(old, old) for old in [*(one for one in new if one in names), *names]))
        for names in (methods, tasks)
    )
    return Comparison(methods, tasks, cells, notes)
