import json
import os
import re
import sys
from pathlib import Path

import pytest

from harness import PPO, hpcrl
from hpcrl import InputError
from hpcrl.platforms.site_profile import load_profile, user_file
from hpcrl.platforms.slurm.sbatch_options import parse_megabytes


def write_user_profile(text):
    user_file().parent.mkdir(parents=True)
    user_file().write_text(text)


def test_flags_beat_the_project_which_beats_the_user(run, tmp_path):
    write_user_profile(
        'account = "me"\nqos = "low"\ntime = "24h"\nsetup = ["true one"]\n[sbatch]\nmem = false\n'
    )
    Path("hpcrl.toml").write_text('\ufeffaccount = "lab"\r\n[sbatch]\r\nexclusive = true\r\n', newline="")
    (tmp_path / "deeper").mkdir()
    done = run.write(PPO).command(
        "submit", "--dry-run", "--no-check", "--qos", "high", cwd="deeper", env=os.environ | {"PATH": ""}
    )
    lines = done.stdout.splitlines()
    assert {
        "#SBATCH --account=lab",
        "#SBATCH --qos=high",
        "#SBATCH --time=1-00:00:00",
        "#SBATCH --exclusive",
    } <= set(lines)
    assert "--mem" not in done.stdout
    assert lines[lines.index("true one") + 2].startswith("exec ")


def test_the_config_beats_the_profiles_cluster_section(run):
    write_user_profile("[cluster]\nport_range = [40000, 40009]\n")
    for sections, ports in ({}, "40000-40009"), (dict(cluster=dict(port_range=[5000, 5009])), "5000-5009"):
        plan = json.loads(hpcrl("plan", run.write(PPO, **sections).config_file, "--json").stdout)
        assert plan["roles"][0]["port"] == ports


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('partiton = "gpu"', "partiton: unknown key. Did you mean partition?"),
        ('mpi = "pmix"', "Did you mean cluster.mpi?"),
        ("partition = gpu", "is not valid TOML"),
        ('setup = "module load x"', "setup: should be a valid list"),
        ('time = "soon"', "time: 'soon' is not a time"),
        ('[sbatch]\nmem = "lots"', "sbatch.mem: 'lots' is not a size"),
        ("[cluster]\nport_range = [1]", "cluster.port_range: "),
    ],
)
def test_a_broken_profile_names_its_file_and_key(text, message):
    Path("hpcrl.toml").write_text(text)
    with pytest.raises(InputError, match=r"(?s)hpcrl\.toml.*" + re.escape(message)):
        load_profile()


@pytest.mark.parametrize(
    ("text", "megabytes"),
    [("4000", 4000), ("64G", 65536), ("1.5gb", 1536), ("1TiB", 2**20), ("1k", 1), ("0", 0)],
)
def test_sizes(text, megabytes):
    assert parse_megabytes(text) == megabytes


def test_every_role_runs_in_the_wrapper(run):
    wrapper = ["sh", "-c", 'echo "wrapped, $0"; exec "$@"', "it's $(so)"]
    Path("hpcrl.toml").write_text(f"wrapper = {json.dumps(wrapper)}\npython = {json.dumps(sys.executable)}\n")
    run.write(PPO, stop=dict(updates=1)).command("run")
    assert all("wrapped, it's $(so)" in run.log(name) for name in ("learner-0", "collector-0"))


def test_the_doctor_checks_this_machine_and_names_a_fix():
    findings = {one["check"]: one for one in json.loads(hpcrl("doctor", "--json").stdout)["findings"]}
    assert [findings[name]["verdict"] for name in ("torch", "MPI", "encryption")] == ["ok"] * 3
    Path("hpcrl.toml").write_text('setup = ["no-such-module load cuda"]')
    output = hpcrl("doctor", expect=1).stdout
    assert re.search(r"FAILED +torch .*no-such-module: command not found\n +-> .*profile's setup", output)
