"""Moves a learner group's whole state to and from its checkpoints. All ranks call each method together."""

import json
from collections.abc import Callable

import msgspec
import numpy as np
import torch

from hpcrl.algos import Algorithm, Trainer
from hpcrl.comm.collective import Collective
from hpcrl.comm.messages import Saved
from hpcrl.config import Config
from hpcrl.envs import Arrays
from hpcrl.errors import InputError, RunError
from hpcrl.models import load_arrays, to_arrays
from hpcrl.seeds import stream
from hpcrl.store import weights
from hpcrl.store.checkpoints import Checkpoints, Manifest, Piece, Shard
from hpcrl.store.files import Fence
from hpcrl.store.record import Progress
from hpcrl.store.segments import ReplayArchive


def finite(arrays: Arrays) -> Arrays:
    for name, array in arrays.items():
        if not (array < np.inf).all():  # minus infinity is how attention masks are written
            raise RunError(
                f"Training diverged: {name} became non-finite. No checkpoint holds that. "
                "Lower algo.learning_rate, or scale the env's rewards and observations down."
            )
    return arrays


class Saver:
    def __init__(
        self,
        store: Checkpoints,
        fence: Fence,
        ranks: Collective,
        config: Config,
        algorithm: Algorithm,
        trainer: Trainer,
        pulse: Callable[[], None],
    ) -> None:
        self._store = store
        self._fence = fence
        self._ranks = ranks
        self._config = config
        self._spec, self._model = algorithm.spec, algorithm.model
        self._trainer = trainer
        replay = trainer.replay
        self._archive = None if replay is None else ReplayArchive(replay, store, fence, pulse)

    def restore(self, warn: Callable[[str], None]) -> Saved | None:
        chosen = self._choose(warn) if self._ranks.rank == 0 else None
        manifest = msgspec.json.decode(
            self._ranks.broadcast(msgspec.json.encode(chosen)), type=Manifest | None
        )
        if manifest is None:
            return None
        trainer, rank = self._trainer, self._ranks.rank
        load_arrays(self._model, weights.decode(self._store.read(manifest.model)))
        state = weights.decode(self._store.read(manifest.trainer))
        for name, tensor in trainer.state().items():
            tensor.copy_(torch.from_numpy(state[name]))
        trainer.env_steps, trainer.updates = manifest.progress.env_steps, manifest.progress.updates
        trainer.stint = manifest.stint
        if rank < len(manifest.shards):
            trainer.rng.bit_generator.state = json.loads(manifest.shards[rank].numpy_rng)
            torch.set_rng_state(
                torch.frombuffer(bytearray(manifest.shards[rank].torch_rng), dtype=torch.uint8)
            )
        else:
            trainer.rng = stream(self._config.seed, "learner", rank, trainer.updates)
        for loss in self._archive.load(manifest.shards, rank, self._ranks.size) if self._archive else []:
            warn(loss)
        return Saved(
            manifest.progress, self.replay_size(), [shard.weights_digest for shard in manifest.shards]
        )

    def _choose(self, warn: Callable[[str], None]) -> Manifest | None:
        manifest, faults = self._store.latest()
        for number, fault in faults.items():
            warn(f"Checkpoint {number} is damaged ({fault}), so training continues from an earlier one.")
            self._store.set_aside(self._fence, number)
        if (
            manifest
            and (saved := weights.read_about(self._store.folder / manifest.model.path).spec)
            and not saved.suits(self._spec)
        ):
            raise InputError(
                f"The env's spaces have changed since the checkpoint, from {saved} to {self._spec}. "
                "Restore the env's earlier version, or start a new run."
            )
        return manifest

    def model_arrays(self) -> Arrays:
        """The model's state. Each rank's batch norms have seen other samples, so they are averaged first."""
        for module in self._model.modules() if self._ranks.size > 1 else ():
            if getattr(module, "track_running_stats", False):
                for buffer in module.buffers(recurse=False):
                    total = self._ranks.sum(buffer.double().cpu().numpy().reshape(-1))
                    buffer.copy_(torch.from_numpy(total / self._ranks.size).view_as(buffer))
        return finite(to_arrays(self._model.state_dict()))

    def about(self, progress: Progress) -> weights.About:
        return weights.About(spec=self._spec, config=self._config.model_dump(), progress=progress)

    def replay_size(self) -> int | None:
        replay = self._trainer.replay
        return None if replay is None else int(self._ranks.sum(np.array([len(replay)]))[0])

    def spill(self) -> None:
        """Writes replay as it fills, so that little is left for a save. No collective."""
        if self._archive:
            self._archive.spill()

    def save(self, progress: Progress) -> Saved:
        store, fence, ranks, trainer = self._store, self._fence, self._ranks, self._trainer
        number = int(ranks.broadcast(b"" if ranks.rank else str(store.next_number()).encode()))
        model = self.model_arrays()
        pieces: list[Piece] = []
        priorities = None
        if self._archive:
            pieces, priorities = self._archive.save(store.path(number, f"priorities-{ranks.rank}.h5"))
        shard = Shard(
            weights_digest=weights.digest(weights.encode(model)),
            numpy_rng=json.dumps(trainer.rng.bit_generator.state),
            torch_rng=torch.get_rng_state().numpy().tobytes(),
            replay=pieces,
            replay_size=None if trainer.replay is None else len(trainer.replay),
            priorities=priorities,
        )
        shards = [
            msgspec.msgpack.decode(one, type=Shard) for one in ranks.gather(msgspec.msgpack.encode(shard))
        ]
        if ranks.rank == 0:
            state = weights.encode(finite(to_arrays(trainer.state())))
            manifest = Manifest(
                number=number,
                progress=progress,
                stint=trainer.stint,
                model=store.write(
                    fence,
                    store.path(number, "model.safetensors"),
                    weights.encode(model, self.about(progress)),
                ),
                trainer=store.write(fence, store.path(number, "trainer.safetensors"), state),
                shards=shards,
            )
            store.commit(fence, manifest, self._config.checkpoint.keep)
        ranks.broadcast(b"")  # the commit deletes segments that it does not know, so none may be written yet
        return Saved(progress, self.replay_size(), [one.weights_digest for one in shards])
