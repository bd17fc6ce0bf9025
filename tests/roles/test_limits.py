"""Sizes that would fill the memory are refused by name, before anything large is allocated."""

import re
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from harness import DQN, PPO, configured, in_process, serial, toy
from hpcrl import InputError
from hpcrl.checks.env import try_env
from hpcrl.compat.loading import load_any

LONG = dict(unroll_steps=128, batch_steps=1024)


@pytest.mark.parametrize(
    ("base", "sections", "message"),
    [
        (PPO, dict(algo=dict(batch_steps=2**33)), "algo.batch_steps gives a batch of 8,589,934,592"),
        (DQN, dict(algo=dict(batch_size=1e10)), "algo.batch_size gives a batch of 10,000,000,000"),
        (DQN, dict(algo=dict(publish_every_steps=1e10)), "algo.publish_every_steps gives"),
        (DQN, dict(algo=dict(n_step=1e9)), "Lower algo.unroll_steps or algo.n_step"),
        (PPO, dict(model=dict(hidden=[10**6, 10**6])), "more than 1 GiB, .* Lower model.hidden"),
        (PPO, dict(env=toy("Huge", noise=True), algo=LONG), "would deliver 1.4 GiB .* Lower collector.envs"),
    ],
)
def test_what_no_machine_can_do_is_refused_before_the_run(base, sections, message):
    with pytest.raises(InputError, match=message):
        try_env(configured(base, **sections), 4, forgiving=True)


def test_large_images_that_compress_well_are_accepted():
    assert try_env(configured(PPO, env=toy("Huge", noise=False), algo=LONG), 4, forgiving=False).steps == 4


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        (dict(model=dict(hidden=[10**8])), "more than 1 GiB"),
        (dict(model=dict(recurrent=True, lstm_size=10**7)), "more than 1 GiB"),
        (dict(algo=dict(batch_steps=2**28)), "8.0 GiB, but this machine has 1.0 GiB. Lower algo.batch_steps"),
        (dict(env=toy("Huge", noise=False), algo=LONG), "Recording 4 unroll.* Lower collector.envs"),
    ],
)
def test_what_depends_on_the_env_or_the_machine_is_refused_as_the_run_starts(monkeypatch, sections, message):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 30))
    with pytest.raises(InputError, match=message):
        serial(PPO, **sections)


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("config = dict(env=dict(kwargs={})); config['env']['kwargs']['all'] = config", "env.kwargs.all"),
        ("widths = []; widths.append(widths); config = dict(model=dict(hidden=widths))", "model.hidden.0"),
        ("main_config = {}; main_config['policy'] = main_config; create_config = {}", "main_config.policy"),
    ],
)
def test_a_config_that_contains_itself(text, key):
    Path("config.py").write_text(text)
    with pytest.raises(InputError, match=f"contains itself at {key}"):
        load_any(Path("config.py"))


def test_check_counts_a_replays_batch_and_warns_that_this_machine_is_too_small(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1 << 30))
    Path("config.py").write_text(f"config = {DQN!r}")
    printed = in_process("check", "config.py", "--set", "algo.batch_size=1e9").stdout
    assert re.search(r"about 3\d\.\d GiB", printed)
    assert "This machine has only 1.0 GiB" in printed
