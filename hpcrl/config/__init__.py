"""The typed config, and how a user's file becomes one."""

from hpcrl.config.algo_base import AlgoConfig
from hpcrl.config.schema import Config, EnvConfig, ModelConfig

__all__ = ["AlgoConfig", "Config", "EnvConfig", "ModelConfig"]
