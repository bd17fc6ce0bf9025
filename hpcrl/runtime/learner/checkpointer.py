"""Saves a learner group's whole state to checkpoints, and restores it."""

import contextlib
import json
import math
import sys
from collections.abc import Callable, Iterator

import numpy as np
import torch

from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Resumed, Saved
from hpcrl.config import Config
from hpcrl.core.errors import InputError, RunError, SiteError
from hpcrl.core.seeds import stream
from hpcrl.envs import MASK, Arrays, Spec
from hpcrl.envs.state import EnvState
from hpcrl.learning.algorithm import Algorithm
from hpcrl.learning.trainer import Trainer
from hpcrl.models import load_arrays, to_arrays
from hpcrl.replay import Pinned
from hpcrl.spaces.slots import sized_like
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints, Manifest, RankState, SavedReplay
from hpcrl.store.files import Fence
from hpcrl.store.record import Progress
from hpcrl.store.segments import ReplayArchive


def require_finite(arrays: Arrays) -> Arrays:
    """Returns the arrays unchanged. Raises RunError if any holds NaN or positive infinity."""
    for name, array in arrays.items():
        if not (array < np.inf).all():  # minus infinity is how attention masks are written
            raise RunError(
                f"Training diverged: {name} became non-finite. No checkpoint holds that. "
                "Lower algo.learning_rate, or scale the env's rewards and observations down."
            )
    return arrays


class Checkpointer:
    """One rank's part in saving and restoring checkpoints.

    All ranks call each public method together, except for `metadata` and `spill`.
    """

    def __init__(
        self,
        store: Checkpoints,
        fence: Fence,
        ranks: Collective,
        config: Config,
        algorithm: Algorithm,
        trainer: Trainer,
        keep_alive: Callable[[], None],
        env_state: EnvState | None = None,
    ) -> None:
        self._env_state = env_state
        self._store, self._fence, self._ranks, self._config = store, fence, ranks, config
        self._spec, self._model, self._trainer = algorithm.spec, algorithm.model, trainer
        self._archives = [
            ReplayArchive(replay.storage, store, fence, keep_alive) for replay in trainer.replays
        ]
        self._dataset_archives = [
            ReplayArchive(Pinned(replay.storage), store, fence, keep_alive)
            for replay in trainer.replays
            if config.algo.is_mixing
        ]

    def restore(self, warn: Callable[[str], None]) -> Resumed:
        """Loads the latest intact checkpoint, if there is one, and returns the event that describes it."""
        manifest = self._ranks.broadcast(None if self._ranks.rank else self._choose(warn), Manifest | None)
        self._kept_steps = self._ranks.broadcast(None if self._ranks.rank else self._roll_back_kept(manifest))
        if manifest is None:
            return Resumed(None)
        trainer, rank = self._trainer, self._ranks.rank
        load_arrays(self._model, weights.decode(self._store.read(manifest.model)))
        if new := trainer.load(weights.decode(self._store.read(manifest.trainer))):
            warn(f"The checkpoint has no state for {', '.join(sorted(new))}, which therefore starts anew.")
        trainer.env_steps, trainer.updates = manifest.progress.env_steps, manifest.progress.updates
        trainer.player_state = manifest.player_state
        if rank < len(manifest.shards):
            own = manifest.shards[rank]
            trainer.rng.bit_generator.state = json.loads(own.numpy_rng)
            torch.set_rng_state(torch.frombuffer(bytearray(own.torch_rng), dtype=torch.uint8))
            if own.cuda_rng and trainer.device.type == "cuda":
                torch.cuda.set_rng_state(torch.frombuffer(bytearray(own.cuda_rng), dtype=torch.uint8))
        else:
            trainer.rng = stream(self._config.seed, "learner", rank, trainer.updates)
        for number in range(len(self._archives)):
            for text in self._restore_replay(number, manifest.shards):
                warn(text)
        self._restore_env(manifest, warn)
        digests = [shard.weights_digest for shard in manifest.shards]
        return Resumed(Saved(manifest.progress, self.replay_size(), digests), manifest.controllers)

    def _restore_replay(self, number: int, shards: list[RankState]) -> list[str]:
        """Returns a message for each loss."""
        if number >= len(shards[0].replays):
            return [f"The checkpoint lacks the algorithm's replay number {number + 1}, which starts empty."]
        saved = [shard.replays[number] for shard in shards]
        losses = []
        if self._dataset_archives:
            if not shards[0].datasets:  # the run has been offline so far, so its replay is the dataset
                return self._restore_dataset(number, saved)
            losses = self._restore_dataset(number, [shard.datasets[number] for shard in shards])
        return losses + self._archives[number].load(saved, self._ranks.rank, self._ranks.size)

    def _restore_dataset(self, number: int, saved: list[SavedReplay]) -> list[str]:
        rank, ranks, total = self._ranks.rank, self._ranks.size, sum(shard.unrolls for shard in saved)
        if not total:
            return []
        if len(saved) != ranks:
            ranks = min(ranks, total)  # every rank needs some, so those of a tiny dataset are held twice
            rank %= ranks
        slots = saved[rank].unrolls if len(saved) == ranks else math.ceil(total / ranks)
        self._trainer.replays[number].storage.pinned_slots = slots
        return self._dataset_archives[number].load(saved, rank, ranks)

    def _restore_env(self, manifest: Manifest, warn: Callable[[str], None]) -> None:
        files = [shard.env for shard in manifest.shards if shard.env]
        if files and self._env_state is not None:
            for text in self._env_state.load(
                lambda rank: self._store.read(files[rank]), len(files), self._ranks.rank
            ):
                warn(text)
        elif files:
            warn("The checkpoint has a state for the env, which only the envs of learner.envs take.")
        elif self._env_state:
            warn("The checkpoint has no state for the env, which therefore starts anew.")

    def _roll_back_kept(self, manifest: Manifest | None) -> int:
        """Deletes the kept weights that are newer than the checkpoint. Returns the latest one's env steps."""
        kept = self._fence.do(self._store.folder, self._store.kept)
        for steps in [one for one in kept if not manifest or one > manifest.progress.env_steps]:
            self._fence.remove(kept.pop(steps))
        return max(kept, default=-1)

    def keep_if_due(self, progress: Progress) -> None:
        """Keeps the weights if they are the first past a multiple of checkpoint.keep_every_steps."""
        every = self._config.checkpoint.keep_every_steps
        if every and progress.env_steps // every > self._kept_steps // every:
            self._kept_steps, model = progress.env_steps, self.model_arrays()
            if self._ranks.rank == 0:
                data = weights.encode(model, self.metadata(progress))
                self._fence.write(self._store.kept_path(progress.env_steps), data)

    def _choose(self, warn: Callable[[str], None]) -> Manifest | None:
        """Returns the latest intact manifest and sets damaged checkpoints aside. Only rank 0 calls it."""
        manifest, faults = self._fence.do(self._store.folder, self._store.latest)
        for number, fault in faults.items():
            warn(f"Checkpoint {number} is damaged ({fault}), so training continues from an earlier one.")
            self._store.set_aside(self._fence, number)
        if not faults:  # a killed attempt may have left up to a whole replay of segments
            self._fence.do(self._store.folder, lambda: self._store.prune(self._fence, sys.maxsize))
        if manifest:
            self._require_suits(weights.read_metadata(self._store.folder / manifest.model.path).spec)
        return manifest

    def _require_suits(self, saved: Spec) -> None:
        if (resized := sized_like(saved, self._spec)) != saved and self._archives:
            raise InputError(
                "The run's replay holds sets with other numbers of entities. Keep env.max_entities and the "
                "env's spaces as they were, or start a new run with init_from."
            )
        if not resized.suits(self._spec):
            raise InputError(
                f"The env's spaces have changed since the checkpoint, from {saved} to {self._spec}."
                f"{saved.images_hint(self._spec)} "
                "Restore the env's earlier version, or start a new run."
            )
        if self._archives and (MASK in saved.fields) != (MASK in self._spec.fields):
            was_masked = MASK in saved.fields
            raise InputError(
                f"The run's replay holds steps {'with' if was_masked else 'without'} action masks. Resume "
                f"with --set env.masks={was_masked}, or start a new run."
            )

    def model_arrays(self) -> Arrays:
        """Returns the model's state. Raises RunError if the weights have diverged."""
        return require_finite(to_arrays(self._model.state_dict()))

    def metadata(self, progress: Progress) -> weights.Metadata:
        return weights.Metadata(self._spec, self._config.model_dump(), progress)

    def replay_size(self) -> int | None:
        """Returns the steps in all ranks' replays, or None if the algorithm has no replay."""
        own = self._own_replay_size()
        return None if own is None else int(self._ranks.sum(np.array([own]))[0])

    def _own_replay_size(self) -> int | None:
        return sum(map(len, self._trainer.replays)) if self._trainer.replays else None

    def clear_replays(self) -> None:
        """Empties the replays of all but a pinned dataset. Earlier checkpoints keep their copies."""
        for replay, archive in zip(self._trainer.replays, self._archives, strict=True):
            replay.storage.clear()
            archive.clear()

    def spill(self) -> None:
        """Writes replay to disk as it fills, so that little is left for a save. It uses no collective."""
        for archive in *self._archives, *self._dataset_archives:
            with contextlib.suppress(SiteError), self._fence.at_once():  # a save writes what is left
                archive.spill()

    def save(self, progress: Progress, states: dict[str, str] | None = None) -> Saved:
        """Writes a checkpoint. Each rank writes its replay, and rank 0 the weights and the manifest.

        `states` are the controllers'. If the file system fails on any rank, all raise `SiteError`, and may
        try again.
        """
        store, ranks, trainer = self._store, self._ranks, self._trainer
        self.model_arrays()  # checked first, so that NaNs are reported as divergence, not as unequal ranks
        trainer.registry.require_equal_ranks()
        state = require_finite(trainer.state())
        with self._writing():
            number = 0 if ranks.rank else store.next_number()
        number, model = ranks.broadcast(number), self.model_arrays()
        replays, datasets, env = [], [], None
        with self._writing():
            if self._env_state:
                path = store.path(number, f"env-{ranks.rank}.npz")
                env = store.write(self._fence, path, self._env_state.save())
            for index, archive in enumerate(self._archives):
                name = f"priorities-{ranks.rank}-{index}.h5" if index else f"priorities-{ranks.rank}.h5"
                replays.append(archive.save(store.path(number, name)))
            for index, archive in enumerate(self._dataset_archives):
                name = f"dataset-priorities-{ranks.rank}-{index}.h5"
                datasets.append(archive.save(store.path(number, name)))
        shard = RankState(
            weights_digest=weights.digest(weights.encode(model)),
            numpy_rng=json.dumps(trainer.rng.bit_generator.state),
            torch_rng=torch.get_rng_state().numpy().tobytes(),
            cuda_rng=torch.cuda.get_rng_state().numpy().tobytes() if trainer.device.type == "cuda" else b"",
            replay_size=self._own_replay_size(),
            datasets=datasets,
            env=env,
        ).with_replays(replays)
        shards = ranks.gather(shard, RankState)
        # This ends in a barrier. The commit deletes unlisted segments, so no rank may write new ones yet.
        with self._writing():
            if ranks.rank == 0:
                self._commit(number, progress, model, state, shards, states or {})
        return Saved(progress, self.replay_size(), [one.weights_digest for one in shards])

    def _commit(
        self,
        number: int,
        progress: Progress,
        model: Arrays,
        state: Arrays,
        shards: list[RankState],
        states: dict[str, str],
    ) -> None:
        store, fence = self._store, self._fence
        data = weights.encode(model, self.metadata(progress))
        manifest = Manifest(
            number=number,
            progress=progress,
            player_state=self._trainer.player_state,
            model=store.write(fence, store.path(number, "model.safetensors"), data),
            trainer=store.write(fence, store.path(number, "trainer.safetensors"), weights.encode(state)),
            shards=shards,
            controllers=states,
        )
        store.commit(fence, manifest, self._config.checkpoint.keep)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Waits for all ranks after the block, and raises `SiteError` on all if the block did on any."""
        fault = ""
        try:
            with self._fence.at_once():
                yield
        except SiteError as error:
            fault = str(error)
        if fault := max(self._ranks.gather(fault, str)):
            raise SiteError(fault)
