"""What commands print, whatever the locale and whatever characters a name has."""

import os
import shutil
from pathlib import Path

from harness import PPO, hpcrl, in_process, serial


def test_a_folders_name_cannot_steer_the_terminal():
    folder = "runs/a\x1b]0;x\x07"
    serial(PPO, folder, stop=dict(env_steps=128))
    commands = (
        ["status"],
        ["status", folder],
        ["status", "--watch"],
        ["stop", folder],
        ["table", folder, "-o", f"{folder}.md"],
        ["export", folder, "-o", f"{folder}.csv"],
    )
    outputs = [in_process(*command).output for command in commands]
    for text in *outputs, hpcrl("status", f"{folder}/nothing", expect=2).stderr:
        assert r"a\x1b]0;x\x07" in text
        assert not set(text) & set("\x1b\x07")


def test_a_profiles_accents_reach_the_check_and_the_script_under_an_ascii_locale():
    profile = 'setup = ["echo café >said"]\n[sbatch]\ncomment = "René"\n'
    Path("profile.toml").write_text(profile, encoding="utf-8")
    Path("config.py").write_text(f"config = {PPO!r}")
    variables = dict(HPCRL_PROFILE="profile.toml", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    Path("bash").symlink_to(shutil.which("bash"))
    variables["PATH"] = str(Path.cwd())  # without Slurm, which may be installed and not running
    script = hpcrl("submit", "config.py", "--dry-run", env=os.environ | variables, encoding="utf-8").stdout
    assert "#SBATCH --comment='René'" in script
    assert Path("said").read_text(encoding="utf-8") == "café\n"
