"""A command runs a config file once, and only a DI-engine file needs the translator."""

import subprocess
import sys
from pathlib import Path

import pytest

from hpcrl.client.sweep import requests
from hpcrl.compat.loading import load_any
from hpcrl.platforms.site_profile import Profile

COUNTING = "with open('executions', 'a') as file:\n    file.write('x')\n"
NATIVE = "config = dict(env=dict(id='CartPole-v1', kwargs=dict(a=[1])), algo=dict(name='dqn'))"
FOREIGN = """
main_config = dict(env=dict(stop_value=195), policy=dict(model=dict(encoder_hidden_size_list=[8, 8])))
create_config = dict(env=dict(type='cartpole'), policy=dict(type='dqn'))
"""


@pytest.mark.parametrize("text", [NATIVE, FOREIGN], ids=["native", "DI-engine"])
def test_a_sweep_runs_its_file_once_and_its_runs_share_no_settings(text):
    (path := Path("counted.py")).write_text(COUNTING + text)
    axes = {"env.kwargs.b": [1, 2], "seed": [0, 1]}
    found = requests([path], None, {}, axes, Profile(), check=False)
    assert Path("executions").read_text() == "x"
    alone = [load_any(path, {"env.kwargs.b": b, "seed": seed}) for b in (1, 2) for seed in (0, 1)]
    assert [request.config for request in found] == alone


def test_a_native_config_imports_no_translator():
    Path("native.py").write_text(NATIVE)
    program = (
        "import pathlib, sys; from hpcrl.compat.loading import load_any; "
        "load_any(pathlib.Path('native.py')); "
        "print(*[name for name in sys.modules if name.startswith('hpcrl.compat.')])"
    )
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert said.stdout.split() == ["hpcrl.compat.loading"]
