"""The battle in which `hpcrl record` plays the scripted army against itself. See docs/tutorials/smax.md."""

from parts import smax

config = dict(env=smax.env, algo=dict(name="mappo"), league=dict(eval_opponent="parts.smax:army"))
