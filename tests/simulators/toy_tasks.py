"""Registers tasks with mjlab, as a lab's module does."""

import copy

from mjlab.managers.curriculum_manager import CurriculumTermCfg
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg, register_mjlab_task
from mjlab.terrains import BoxFlatTerrainCfg, TerrainEntityCfg, TerrainGeneratorCfg

BASE = "Mjlab-Cartpole-Balance"
LEVELS = 8


def promote(env, env_ids):
    up = env.episode_length_buf[env_ids] >= 0
    env.scene.terrain.update_env_origins(env_ids, up, ~up)
    return env.common_step_counter


def register(name, change):
    settings, training = load_env_cfg(BASE), load_rl_cfg(BASE)
    change(settings, training)
    register_mjlab_task(name, settings, settings, training)


def with_groups(settings, training):
    for name in "heights", "commands", "priv_mass":
        settings.observations[name] = copy.deepcopy(settings.observations["critic"])
    training.obs_groups = {"actor": ("actor", "commands", "priv_mass"), "critic": ("critic", "heights")}
    training.clip_actions = 0.5
    training.critic.hidden_dims = (32,)


def with_levels(settings, _):
    ground = TerrainGeneratorCfg(
        size=(4.0, 4.0), num_rows=LEVELS, curriculum=True, sub_terrains={"flat": BoxFlatTerrainCfg()}
    )
    settings.scene.terrain = TerrainEntityCfg(
        terrain_type="generator", terrain_generator=ground, max_init_terrain_level=0
    )
    settings.curriculum = {"promote": CurriculumTermCfg(func=promote)}


register("Groups", with_groups)
register("Levels", with_levels)
