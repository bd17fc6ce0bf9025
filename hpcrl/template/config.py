"""This is an example config for the env in my_env.py and the network in my_model.py.

Try it with `hpcrl check config.py`, then `hpcrl run config.py` or `hpcrl submit config.py`.
"""

config = dict(
    name="corridor",
    env=dict(factory="my_env:Corridor", kwargs=dict(length=8), log_info=["reached_goal"]),
    model=dict(factory="my_model:make_encoder", kwargs=dict(width=64)),
    algo=dict(name="ppo"),
    learner=dict(nodes=1, ranks_per_node=1),
    collector=dict(count=1, envs=8),
    eval=dict(every_steps=4_096),
    stop=dict(env_steps=200_000, eval_return=0.9),
)
