"""Keeps from the actor the parts of an observation that simulators mean for a critic or a teacher."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from hpcrl.core.errors import InputError
from hpcrl.spaces.spec import Spec, is_within

_MARKS = {"critic", "privileged", "priv"}
# A task may be about a teacher, so that word marks a key only beside these.
_PLAIN_WORDS = {"obs", "observation", "observations", "state", "states", "policy"}


def privileged_keys(spec: Spec) -> list[str]:
    """Returns the dotted keys of the fields whose names mark them as privileged. A team's are its agents'."""
    if spec.groups:
        return list(dict.fromkeys(key for group in spec.groups for key in privileged_keys(group.spec)))
    keys = spec.input_keys
    is_rl_games = {key.partition(".")[0] for key in keys} == {"obs", "states"}  # `states` is its critic's
    return [
        key
        for key in keys
        if any(map(_is_marked, key.split("."))) or (is_rl_games and is_within(key, "states"))
    ]


def _is_marked(key: str) -> bool:
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", key)}
    return bool(words & _MARKS) or words - _PLAIN_WORDS == {"teacher"}


def with_privileged_hidden(spec: Spec, actor_sees: Sequence[str], critic_only: Sequence[str]) -> Spec:
    """Returns the spec with its privileged fields for the critic alone, but for those in `actor_sees`."""
    keys = [key for agent in [group.spec for group in spec.groups] or [spec] for key in agent.input_keys]
    for asked in actor_sees:
        named = [key for key in keys if is_within(key, asked)]
        if not named:
            raise InputError(
                f"model.actor_sees names {asked!r}, but the observation has only: {', '.join(keys)}."
            )
        if any(is_within(key, other) for key in named for other in critic_only):
            raise InputError(f"model.actor_sees and model.critic_only both name {asked!r}. Keep one of them.")
    if not spec.groups:
        return _hiding(spec, actor_sees)
    groups = tuple(replace(group, spec=_hiding(group.spec, actor_sees)) for group in spec.groups)
    return replace(spec, groups=groups)


def _hiding(spec: Spec, actor_sees: Sequence[str]) -> Spec:
    hidden = [key for key in privileged_keys(spec) if not any(is_within(key, asked) for asked in actor_sees)]
    if not hidden:
        return spec
    if hidden == spec.input_keys:
        raise InputError(
            f"The names of all the observation's keys ({', '.join(hidden)}) mark them as privileged, which "
            "leaves the actor nothing to see. List those that it may read in model.actor_sees."
        )
    return replace(spec, critic_only=(*spec.critic_only, *hidden))
