"""Takes an earlier run as the source of a new one: its stored config, its frozen code and its inputs."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from hpcrl.client.staleness import changed_weights, listed
from hpcrl.client.where import Where
from hpcrl.config import Config
from hpcrl.config.algo_base import UnresolvedAlgoConfig
from hpcrl.config.class_answers import as_given
from hpcrl.config.loading import load
from hpcrl.config.validation import as_written
from hpcrl.core.errors import InputError
from hpcrl.core.installation import has_torch
from hpcrl.platforms.site_python import has_own_python, require_fitting
from hpcrl.results.experiments import history
from hpcrl.store.code import require_frozen, unfrozen_modules
from hpcrl.store.copies import copy_code
from hpcrl.store.datasets import dataset_paths
from hpcrl.store.identity import Origin, Site
from hpcrl.store.inputs import trained_settings
from hpcrl.store.packages import Installed, installed_here, package_differences, summary, trained_with
from hpcrl.store.rundir import RunDir, input_path
from hpcrl.store.searches import read_trial


@dataclass(frozen=True)
class Original:
    """A run that is repeated. Nothing here writes to its directory."""

    run: RunDir
    config: Config  # as it is stored
    given: frozenset[str]  # the dotted keys that the command sets or sweeps

    @classmethod
    def open(cls, path: Path, given: Iterable[str]) -> Self:
        run = RunDir.open(path)
        run.require_data()
        require_frozen(run.code)
        return cls(run, run.config(), frozenset(given))

    def load(self, overrides: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Config:
        """Returns the config of a repeat. `defaults` are those of this site's profile."""
        stored = self.config
        if overrides.get("algo.name", stored.algo.name) != stored.algo.name:
            raise InputError(
                f"A repeat cannot change algo.name, as {self.run.path} has stored all the settings of "
                f"{stored.algo.name}. Use a config file for another algorithm."
            )
        data = as_written(as_given(stored))
        data["cluster"] = stored.cluster.model_dump(exclude_defaults=True)  # the profile gives the others
        if stored.is_trial:  # a repeat belongs to no search
            data["tune"] = None
        if overrides.get("model.memory"):  # which makes a model recurrent
            data["model"].pop("recurrent", None)
        config = load(data, overrides, defaults)
        if modules := unfrozen_modules(set(config.references) - set(stored.references), self.run.code):
            raise InputError(
                f"The frozen code of {self.run.path} does not have {listed(modules)}. Use a config file to "
                "train with other modules."
            )
        return config

    @property
    def class_settings(self) -> dict[str, Any]:
        """Returns the settings that a user's algorithm had, as hpcrl's defaults may have changed since."""
        algo = self.config.algo
        if isinstance(algo, UnresolvedAlgoConfig) and algo.class_facts:
            return {key: value for key, value in algo.model_dump().items() if key != "class_facts"}
        return trained_settings(self.run)

    @property
    def origin(self) -> Origin | None:
        """Returns the start that says where the frozen code came from."""
        return next(reversed(self.run.identity().origins), None)

    def working_folder(self) -> str:
        """Returns where the repeat's relative paths begin: as the original's did, if they still can."""
        folder = Path(self.run.identity().launch.cwd)
        if "algo.dataset" in self.given or not os.access(folder, os.X_OK):
            return str(Path.cwd())
        datasets = self.config.algo.datasets()
        has_moved = not _can_read(datasets, folder) and _can_read(datasets, Path.cwd())
        return str(Path.cwd() if has_moved else folder)

    def require_apart(self, new: RunDir) -> None:
        if new.path.resolve().is_relative_to(self.run.path.resolve()):
            raise InputError(
                f"A repeat of {self.run.path} needs a directory outside it. Choose another --run-dir, or "
                "continue the run with `hpcrl resume`."
            )

    def kept_inputs(self, config: Config) -> list[str]:
        """Returns the keys of the weights that a repeat takes from the original's copies."""
        same = [key for key, source in config.inputs.items() if self.config.inputs.get(key) == source]
        return [key for key in same if key not in self.given]

    def copy_to(self, code: Path, config: Config) -> None:
        """Copies the frozen code into the new folder `code`, with the weights that `config` still names."""
        try:
            copy_code(self.run.code, code)
        except PermissionError as error:
            raise InputError(
                f"{error.filename} is private to its owner, as a config may hold credentials. The owner can "
                "share it with `chmod -R a+rX`, if it holds none."
            ) from None
        kept = self.kept_inputs(config)
        for key in self.config.inputs:
            if key not in kept:
                input_path(code, key).unlink(missing_ok=True)
            elif not input_path(code, key).exists():  # its source may have trained on since
                raise InputError(
                    f"{input_path(self.run.code, key)}, the run's copy of {key}, is missing. Restore it, or "
                    f"name other weights with --set {key}=PATH."
                )

    def changed_weights(self, repeat: RunDir) -> list[str]:
        """Returns the weights that an existing run has copied, and that a new repeat would have others of."""
        config = repeat.config()
        kept = self.kept_inputs(config)
        others = [
            key
            for key in kept
            if input_path(repeat.code, key).read_bytes() != input_path(self.run.code, key).read_bytes()
        ]
        return others + changed_weights(config, repeat.code, besides=kept)

    def warnings(self, where: Where, present: Installed | None) -> Iterator[str]:
        """Yields the reasons why a repeat may not give what the original did."""
        run, config, past = self.run, self.config, history(self.run)
        if past["changes"] != "none":
            yield (
                f"{run.path} changed in mid-run: {past['changes']}. The repeat keeps to the stored config "
                "from its first step to its last."
            )
        if "+" in past["code"]:
            yield f"The code of {run.path} changed in mid-run. The repeat has the last version throughout."
        if (trial := read_trial(run)) and trial.pruned:
            yield f"Its search pruned {run.path}. The repeat trains for the whole budget."
        if config.deterministic and run.record().main.restarts:
            yield f"{run.path} was restarted from a checkpoint, so the repeat will not have the same weights."
        if config.deterministic and config.learner.ranks > 1 and run.identity().launch.serial != where.serial:
            yield f"--serial trains on one rank, and only one of {run.path} and its repeat has that flag."
        if present and (differences := package_differences([trained_with(run), [present]])):
            yield f"The packages differ from those that the original trained with: {summary(differences)}."


def _can_read(datasets: list[str], folder: Path) -> bool:
    return all(os.access(path, os.R_OK) for path in dataset_paths(datasets, folder))


def present_packages(site: Site, where: Where) -> Installed | None:
    """Returns the packages with which new runs will train, as far as they are known on this machine."""
    if where.platform == "k8s" or (where.platform and site.job_python):
        return None
    if not has_own_python(site):
        return installed_here() if has_torch() else None
    with contextlib.suppress(InputError):  # the start-up check explains that
        return Installed(0, require_fitting(site, set_up=bool(where.platform)), is_whole=False)
    return None
