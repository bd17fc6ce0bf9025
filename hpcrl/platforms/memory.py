"""Estimates the memory that a run's roles take on a node."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from hpcrl.config import Config, EnvConfig
from hpcrl.config.class_answers import known_cadence
from hpcrl.config.simulators import suite_of
from hpcrl.placement import Slot
from hpcrl.rollout.episodes import round_size
from hpcrl.store.identity import SlurmOptions

_MEGABYTES = {"coordinator": 500, "learner": 2000, "collector": 1000, "inference": 1500, "evaluator": 1000}
_CUDA_MEGABYTES = 3000
_SIMULATOR_MEGABYTES = 2000  # of a suite's tensor env, with its compiler
_GPU_SIMULATOR_MEGABYTES = 8000
_FILM_MEGABYTES = 500  # of the process that films, with the encoder, beside its env
_WORKER_MEGABYTES = 100  # of the pages that a forked process comes to copy
_SPARE_MEGABYTES = 250  # of each role's own share, which hold small envs and batches
# Of the weights. A rank also has gradients, optimiser state, targets, and what it is sending and saving.
_MODEL_COPIES = {"coordinator": 0, "learner": 10, "collector": 3, "inference": 3, "evaluator": 4}
_BATCH_COPIES = 3  # of observations: as they arrive or are recorded, packed, and joined
_UPDATE_COPIES = 4  # of the inputs of an update on the CPU, for their scaled form and their activations
_MARGIN = 1.3  # for a replay, and for envs, which grow after the few steps for which they are measured


class Need(NamedTuple):
    """Megabytes on one node. The `replay` and the `envs` were measured, so the run cannot do with less."""

    total: int  # with margins and allowances
    replay: int = 0
    envs: int = 0

    def times(self, runs: int) -> "Need":
        return Need(*(runs * part for part in self))


def of_roles(slots: Iterable[Slot], config: Config, options: SlurmOptions) -> Need:
    return Need(*map(sum, zip(*(_of_role(slot, config, options) for slot in slots), strict=True)))


def of_elastic_collector(config: Config, options: SlurmOptions) -> Need:
    """Returns the need of the job of one elastic collector, with its batch process."""
    need = _of_role(Slot(name="collector", kind="collector", host=None), config, options)
    return need._replace(total=need.total + _MEGABYTES["collector"])


def of_serial_run(config: Config) -> Need:
    simulators = sum(map(_of_simulator, [config.env, config.env, *config.eval_envs.values()]))
    return Need(8000 + simulators + _of_filming(config))


def _of_role(slot: Slot, config: Config, options: SlurmOptions) -> Need:
    kind, is_on_gpu = slot.kind, slot.gpu is not None
    snapshots = config.league.cache_size if config.league and kind not in ("coordinator", "inference") else 0
    total = _MEGABYTES[kind] + _CUDA_MEGABYTES * is_on_gpu
    total += (_MODEL_COPIES[kind] + snapshots) * (options.model_bytes >> 20)
    if config.learner.envs:
        made = {"learner": [config.env], "evaluator": [config.env, *config.eval_envs.values()]}
        total += sum(map(_of_simulator, made.get(kind, [])))
    if kind == "evaluator":
        total += _of_filming(config)
    if kind == "collector":
        total += _WORKER_MEGABYTES * _workers(config)
    has_replay = kind == "learner" and not (config.learner.envs and is_on_gpu)  # or the GPU has it
    replay = (options.replay_bytes >> 20) // config.learner.ranks * has_replay
    envs = _env_bytes(kind, config, options) >> 20
    data = math.ceil(_MARGIN * envs) + (_batch_bytes(slot, config, options) >> 20)
    return Need(total + math.ceil(_MARGIN * replay) + max(0, data - _SPARE_MEGABYTES), replay, envs)


def _workers(config: Config) -> int:
    return min(config.collector.workers, config.collector.envs)


def _env_bytes(kind: str, config: Config, options: SlurmOptions) -> int:
    """Returns the memory of a role's host envs. A rank or an inference server makes one, for its spaces."""
    variants = 1 + len(config.eval_envs)
    processes, envs = {
        "coordinator": (0, 0),
        "collector": (_workers(config) or 1, config.collector.envs),
        "evaluator": (variants, variants * round_size(config.eval.episodes)),
    }.get(kind, (1, 1))
    return processes * options.env_process_bytes + envs * options.env_bytes


def _batch_bytes(slot: Slot, config: Config, options: SlurmOptions) -> int:
    """Returns the memory of the observations that a role holds outside the replay."""
    if not (cadence := known_cadence(config)):
        return 0
    algo, step = config.algo, _BATCH_COPIES * options.frame_bytes
    if slot.kind == "collector":
        return step * config.collector.envs * (cadence.unroll_steps + cadence.overlap)
    if slot.kind != "learner":
        return 0
    # A user's class may give these names to values of any type.
    sizes = (getattr(algo, name, 0) for name in ("batch_size", "minibatch_size"))
    counts = (int(size) for size in sizes if isinstance(size, int | float) and size >= 1)
    update = next(counts, cadence.iteration_steps)
    computed = _UPDATE_COPIES * options.input_bytes * update if slot.gpu is None else 0
    return (step * cadence.iteration_steps + computed) // config.learner.ranks


def _of_filming(config: Config) -> int:
    return _FILM_MEGABYTES + _of_simulator(config.env) if config.eval.video_every_steps else 0


def _of_simulator(env: EnvConfig) -> int:
    if env.is_on_gpu:
        return _GPU_SIMULATOR_MEGABYTES
    return _SIMULATOR_MEGABYTES if env.is_alone or suite_of(env.id) else 0
