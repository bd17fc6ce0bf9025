"""Who can reach a Doom match."""

import contextlib

import psutil
import pytest

from hpcrl import InputError
from hpcrl.games import doom, loopback


def test_every_player_of_a_match_listens_on_the_loopback_interface_alone():
    before = psutil.Process().children()
    with contextlib.closing(doom.Deathmatch(players=3)) as game:
        game.reset(0)
        for _ in range(5):
            game.play(dict.fromkeys(range(3), 2))
        players = [child for child in psutil.Process().children() if child not in before]
        assert [[end.laddr.ip for end in player.net_connections()] for player in players] == [
            ["127.0.0.1"]
        ] * 3
        assert all(game.observe(seat)[0].any() for seat in range(3))


def test_a_match_is_refused_where_it_cannot_be_confined(monkeypatch, tmp_path):
    script = tmp_path / "elsewhere.py"
    script.write_text(
        "import os, runpy\nos.uname = lambda: os.uname_result(['Linux', '', '', '', 'ppc64le'])\n"
        f"runpy.run_path({loopback.__file__!r}, run_name='__main__')"
    )
    monkeypatch.setattr(loopback, "__file__", str(script))
    doom._require_loopback.cache_clear()
    with pytest.raises(InputError, match=r"cannot keep other hosts out here .*ppc64le"):
        doom.Deathmatch()
