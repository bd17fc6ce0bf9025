"""The config schema. Sizes and schedules are global, whatever the number of processes."""

import dataclasses
import math
from typing import Annotated, Literal, Self

from pydantic import Field, SerializeAsAny, ValidationError, model_validator

from hpcrl.config.algo_base import AlgoConfig, Cadence, ReplayConfig, UnresolvedAlgoConfig
from hpcrl.config.env import EnvConfig, EvalConfig
from hpcrl.config.fields import (
    Call,
    Count,
    Port,
    Positive,
    Section,
    Size,
    Weight,
    is_reference,
    is_script,
    merged,
)
from hpcrl.config.forms import references_in
from hpcrl.config.hosting import require_host
from hpcrl.config.kubernetes import KubernetesConfig
from hpcrl.config.league import LeagueConfig
from hpcrl.config.model import ModelConfig
from hpcrl.config.tune import TuneConfig

MAIN_GROUP = "main"
MAX_COLLECTORS = 4096
HostName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
_OWN_EXPLORATION = ("dqn", "pqn", "r2d2", "qmix", "sac", "flashsac", "td3", "iql")  # with no `Distribution`


class LearnerConfig(Section):
    nodes: Size = Field(1, le=1024, description="Nodes that hold learner ranks.")
    ranks_per_node: Size = Field(1, le=64, description="Learner ranks (MPI processes) on each node.")
    gpus_per_rank: Count | None = Field(None, description="Default: 1 where there are GPUs, else 0.")
    cpus: Size | None = Field(
        None, description="Cores per rank. Default: 2 on Slurm, the spare ones locally."
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="`auto` uses any GPU, and in a job fails if it cannot. `cuda` always needs one."
    )
    precision: Literal["fp32", "bf16"] = Field("fp32", description="`bf16` autocasts the learner's networks.")
    tf32: bool | Literal["convolutions"] = Field(
        True, description="On a GPU, multiply float32 numbers as TF32. `False` gives true float32."
    )
    compile: bool | Literal["auto"] = Field(
        "auto",
        description="Compile updates and a rank's acting, on a GPU into CUDA graphs. `auto` does so in "
        "long runs that gain.",
    )
    envs: Count = Field(
        0,
        le=1 << 20,
        description="Copies of a tensor env that each rank steps itself, in place of collectors.",
    )
    hosts: list[HostName] = Field([], description="Slurm nodes to use, one for each of `nodes`.")
    port: Port | Literal["auto"] = Field("auto", description="Port of a node's first rank; others count up.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hosts and not len(self.hosts) == len(set(self.hosts)) == self.nodes:
            raise ValueError(f"hosts must name {self.nodes} different nodes, as many as learner.nodes")
        if self.device == "cuda" and self.gpus_per_rank == 0:
            raise ValueError('device="cuda" needs gpus_per_rank of 1 or more')
        if self.port != "auto" and self.port + self.ranks > 65536:
            raise ValueError(f"port leaves no room for {self.ranks} ranks below 65536; choose a lower one")
        return self

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


class CollectorConfig(Section):
    count: Size = Field(1, le=MAX_COLLECTORS, description="Collector processes, for each learner group.")
    envs: Size = Field(8, le=65536, description="Envs in each collector.")
    workers: Count = Field(
        0, le=1024, description="Subprocesses per collector that step its envs in parallel. For slow envs."
    )
    cpus: Size = Field(1, description="Cores for each collector.")
    nodes: Count = Field(
        0, le=1024, description="Extra Slurm nodes for collectors. With 0, they use the learners' nodes."
    )
    hosts: list[HostName] = Field([], description="Slurm nodes to use in turn, in place of `nodes`.")


class InferenceConfig(Section):
    count: Count = Field(
        0,
        le=1024,
        description="Inference servers per learner group. With 0, each collector runs the policy itself.",
    )
    gpus: int = Field(0, ge=0, le=1, description="1 gives each server a GPU, beside the learners'.")
    cpus: Size = Field(1, description="Cores for each inference server.")
    batch_size: Size | None = Field(
        None,
        description="Observations in a full batch. Default: the envs of half of a server's collectors.",
    )
    timeout_ms: Weight = Field(2.0, description="How long a request may wait for a batch to fill.")


class CoordinatorConfig(Section):
    port: Port | Literal["auto"] = Field("auto", description="Where the coordinator listens.")
    hang_seconds: Positive = Field(
        60.0, ge=2, description="A role that is silent, or stuck in one step, for this long is restarted."
    )
    start_seconds: Positive = Field(600.0, description="Time allowed for a role to start, or data to arrive.")
    max_fruitless_starts: Size = Field(
        5, description="Starts of a role without progress before the run fails."
    )


class ClusterConfig(Section):
    mpi: str = Field(
        "auto",
        pattern=r"^\w+$",
        description="How ranks start on Slurm: `auto`, `site`, `mpiexec`, or a plugin of `srun --mpi`.",
    )
    allreduce: Literal["mpi", "nccl"] = Field("mpi", description="What carries gradients between GPUs.")
    cuda_aware_mpi: bool | Literal["auto"] = Field(
        "auto", description="Pass GPU buffers to MPI. `auto` does so where a probe shows that to be safe."
    )
    interface: str | None = Field(None, description="Network interface to listen on, such as `ib0`.")
    port_range: list[Port] | None = Field(
        None, min_length=2, max_length=2, description="`[low, high]`: where `auto` ports come from."
    )

    @model_validator(mode="after")
    def _ascending(self) -> Self:
        if self.port_range and self.port_range[0] > self.port_range[1]:
            raise ValueError("port_range must be [low, high]")
        return self


class StopConfig(Section):
    env_steps: Size | None = Field(None, description="Ends with the iteration that reaches this many steps.")
    updates: Size | None = Field(None, description="Ends after exactly this many updates.")
    eval_return: float | None = Field(None, description="Ends once a mean evaluation return reaches this.")
    seconds: Positive | None = Field(None, description="Ends after this training time, over all restarts.")
    periods: Size | None = Field(None, description="Ends a league after this many periods in all.")


class CheckpointConfig(Section):
    every_seconds: Positive = Field(300.0, description="Longest time between checkpoints.")
    keep: Size = Field(3, ge=2, description="How many of the latest checkpoints are kept.")
    keep_every_steps: Size | None = Field(
        None, description="Env steps between weights that are kept for good, for `hpcrl eval --at`."
    )


class Config(Section):
    """The validated settings of one run. docs/reference/keys.md lists all keys."""

    name: str = Field(
        "run",
        pattern=r"^[^/\\\x00-\x1f.][^/\\\x00-\x1f]*$",
        max_length=100,
        description="Names the run directory and the job. Default: the config file's name.",
    )
    seed: Count = Field(0, description="Seeds the weights, the envs and all sampling.")
    deterministic: bool = Field(False, description="Make the trained weights independent of timing.")
    init_from: str | None = Field(
        None, description="A run, a checkpoint or a weights file, whose weights the run starts from."
    )
    env: EnvConfig
    algo: SerializeAsAny[AlgoConfig]
    model: ModelConfig = ModelConfig()
    callbacks: list[Call] = Field(
        [], description="Subclasses of `hpcrl.Callback`, each as the class or `dict(name=..., kwargs=...)`."
    )
    league: LeagueConfig | None = None
    learner: LearnerConfig = LearnerConfig()
    collector: CollectorConfig = CollectorConfig()
    coordinator: CoordinatorConfig = CoordinatorConfig()
    cluster: ClusterConfig = ClusterConfig()
    kubernetes: KubernetesConfig = KubernetesConfig()
    inference: InferenceConfig = InferenceConfig()
    eval: EvalConfig = EvalConfig()
    stop: StopConfig = StopConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    tune: TuneConfig | None = None

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not isinstance(self.algo, UnresolvedAlgoConfig):
            self.algo.cadence(self.learner.ranks)
        if self.model.recurrent not in self.algo.recurrence:
            problem = (
                "takes no memory; leave out model.memory and model.recurrent"
                if self.model.recurrent
                else "needs a memory; leave out model.recurrent=False"
            )
            hint = " (r2d2 is the recurrent dqn)" * (self.algo.name in ("dqn", "r2d2"))
            raise ValueError(f"algo.name={self.algo.name!r} {problem}{hint}")
        self.algo.require_model(self.model, self.learner.ranks)
        for_critic = ["critic_only"] if self.model.critic_only else self.model.critic_keys
        if for_critic and not self.algo.has_critic:
            raise ValueError(
                f"{self.algo.name} acts by its value network, so it has no critic for model.{for_critic[0]}; "
                "use an actor-critic, such as ppo or sac"
            )
        if self.model.initial_std and self.algo.name in _OWN_EXPLORATION:
            raise ValueError(
                f"{self.algo.name} explores by settings of its own in algo, and not by model.initial_std; "
                "leave that out"
            )
        if self.algo.learning_rate_schedule != "constant" and self.stop.env_steps is None:
            raise ValueError(
                f'algo.learning_rate_schedule="{self.algo.learning_rate_schedule}" needs stop.env_steps, '
                "where it ends"
            )
        if self.stop.eval_return is not None and self.eval.every_steps is None:
            raise ValueError("stop.eval_return needs evaluations; set eval.every_steps")
        return self

    @model_validator(mode="after")
    def _league_fits(self) -> Self:
        league = self.league
        if not league:
            if self.stop.periods:
                raise ValueError("stop.periods is for leagues, and the config has no league section")
            return self
        if self.deterministic and league.groups > 1:
            raise ValueError(
                "which of a league's groups ends its period first depends on timing; set league.groups=1 or "
                "deterministic=False"
            )
        if self.algo.is_offline:
            raise ValueError(
                "a league's players learn from the matches that they play, and an offline run plays none; "
                "leave out league, or add live data with algo.dataset_share"
            )
        warmup = self.algo.warmup_steps if isinstance(self.algo, ReplayConfig) else 0
        if league.replaces_weights_each_period and warmup >= league.period_steps:
            raise ValueError(
                f"each period begins with an empty replay, and algo.warmup_steps ({warmup:,}) leaves no "
                f"update in its {league.period_steps:,} steps; lower it, or raise league.period_steps"
            )
        return self

    @model_validator(mode="after")
    def _collectors_fit(self) -> Self:
        if self.deterministic and self.inference.count:
            raise ValueError(
                "which requests share an inference server's batch depends on timing; set inference.count=0 "
                "or deterministic=False"
            )
        if self.inference.count and self.algo.is_offline:
            raise ValueError(
                "an offline run has no collectors to serve; set inference.count=0, or add live data with "
                "algo.dataset_share"
            )
        if self.collectors > MAX_COLLECTORS:
            raise ValueError(
                f"all groups together may have {MAX_COLLECTORS:,} collectors; lower collector.count"
            )
        return self

    @model_validator(mode="after")
    def _learner_fits(self) -> Self:
        if not (envs := self.learner.envs * self.learner.ranks):
            return self
        if self.algo.is_offline:
            raise ValueError(
                "an offline run steps no envs; leave out learner.envs or algo.dataset, or learn from both "
                "with algo.dataset_share"
            )
        clashes = {
            "inference.count": self.inference.count,
            "collector.count": self.collector.count > 1,
            "collector.nodes": self.collector.nodes,
            "collector.workers": self.collector.workers,
        }
        if key := next((key for key, is_set in clashes.items() if is_set), None):
            raise ValueError(f"with learner.envs, the ranks make all data themselves; leave out {key}")
        cadence = None if isinstance(self.algo, UnresolvedAlgoConfig) else self.cadence
        if cadence and cadence.unrolls % envs:
            raise ValueError(
                f"the ranks step {envs:,} envs in all, for {cadence.unroll_steps} steps at a time; set "
                f"algo.batch_steps={envs * cadence.unroll_steps} or a multiple of it, or change learner.envs"
            )
        return self

    @model_validator(mode="after")
    def _eval_envs_are_valid(self) -> Self:
        for name in self.eval.envs:
            try:
                self._eval_env(name)
            except ValidationError as error:
                first = error.errors()[0]
                key = ".".join(map(str, ("eval.envs", name, *first["loc"])))
                known = f"The keys are those of env: {', '.join(EnvConfig.model_fields)}"
                cause = f"unknown key. {known}" if first["type"] == "extra_forbidden" else first["msg"]
                raise ValueError(f"{key}: {cause}") from None
        return self

    @model_validator(mode="after")
    def _envs_have_a_host(self) -> Self:
        require_host(self)
        return self

    def _eval_env(self, name: str) -> EnvConfig:
        change = self.eval.envs[name]
        replaced = {"id", "factory", *change} if change.get("id") or change.get("factory") else set()
        return EnvConfig.model_validate(merged(self.env.model_dump(exclude=replaced), change))

    @property
    def eval_envs(self) -> dict[str, EnvConfig]:
        """Returns the whole `env` section of each of eval.envs."""
        return {name: self._eval_env(name) for name in self.eval.envs}

    @property
    def simulates_on_gpu(self) -> bool:
        """Returns whether the env, or any of eval.envs, needs a GPU."""
        return any(env.is_on_gpu for env in (self.env, *self.eval_envs.values()))

    @property
    def return_weights(self) -> list[float] | Literal["first"] | None:
        """Returns env.return_weights or else the weights that learning maximises. None is the plain sum."""
        weights = self.env.return_weights
        if self.league:
            return weights
        if not weights and len(self.algo.reward_weights or []) > 1:  # a lone weight is only a scale
            weights = self.algo.reward_weights
        return None if not weights or set(weights) == {1} else weights

    @property
    def scored_env(self) -> EnvConfig:
        return self.env.model_copy(update={"return_weights": self.env.return_weights or self.return_weights})

    def with_env(self, env: EnvConfig) -> Self:
        return self.model_copy(update={"env": env})

    @property
    def is_trial(self) -> bool:
        return self.tune is not None and self.tune.trial is not None

    @property
    def evaluations_can_steer(self) -> bool:
        """Returns whether an evaluation's result can end the run, or get it chosen over others."""
        return self.stop.eval_return is not None or bool(self.callbacks) or self.is_trial

    @property
    def cadence(self) -> Cadence:
        return self.cadence_for(self.learner.ranks)

    def cadence_for(self, ranks: int) -> Cadence:
        cadence = self.algo.cadence(ranks)
        if not self.learner.envs:
            return cadence
        # Ranks act with their latest weights, and a tensor env steps all its envs at once.
        envs = self.learner.envs * ranks
        unrolls = cadence.unrolls
        if isinstance(self.algo, ReplayConfig):
            unrolls = envs * max(1, unrolls // envs)
        return dataclasses.replace(cadence, unrolls=unrolls, max_lag=0)

    @property
    def turn_taking(self) -> str | None:
        """Says how to keep all envs busy, if collectors have more than the algorithm can use at once."""
        envs, usable = self.collector.count * self.collector.envs, self.cadence.usable_envs
        if not self.collectors or envs <= usable:
            return None
        ranks = self.learner.ranks
        setting = self.algo.setting_for(ranks * math.ceil(envs / ranks))
        return (
            f"the {envs:,} envs take turns, {usable:,} at a time; to step all at once, though a step may "
            f"then teach less, set {setting}"
        )

    @property
    def groups(self) -> list[str]:
        """Returns the names of the learner groups: main, group2, group3 and so on."""
        return [
            MAIN_GROUP,
            *(f"group{number + 1}" for number in range(1, self.league.groups if self.league else 1)),
        ]

    @property
    def collectors(self) -> int:
        """Returns the number of collectors in all groups. With G groups, collector i serves group i % G."""
        return 0 if self.algo.is_offline or self.learner.envs else self.collector.count * len(self.groups)

    @property
    def policies(self) -> dict[str, str]:
        """Returns the outside policies (teacher, expert, opponents) as config key -> script or path."""
        guide, league = self.algo.guide(), self.league
        found = dict([guide]) if guide else {}
        if league:
            found |= {f"league.opponents.{name}": source for name, source in league.opponents.items()}
            found["league.eval_opponent"] = league.eval_opponent
        return found

    @property
    def references(self) -> list[str]:
        """Returns every `module:name` reference in the config."""
        envs = [name for env in (self.env, *self.eval_envs.values()) for name in env.references]
        named = [*envs, *self.model.references, self.algo.name, self.league and self.league.matchmaker]
        named += [str(self.algo.optimizer), *(callback.name for callback in self.callbacks)]
        named += references_in(
            self.model_dump(include={"env", "eval", "model", "algo", "league", "callbacks"})
        )
        return [name for name in named if name and ":" in name] + [
            *filter(is_reference, self.policies.values())
        ]

    @property
    def inputs(self) -> dict[str, str]:
        """Returns the weights that the run keeps a copy of, as config key -> path."""
        paths = {key: source for key, source in self.policies.items() if not is_script(source)}
        paths |= self.model.inputs
        return paths | ({"init_from": self.init_from} if self.init_from else {})
