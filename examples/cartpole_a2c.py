config = dict(
    env=dict(id="CartPole-v1"),
    algo=dict(name="a2c:A2C", entropy_weight=0.005),
    learner=dict(ranks_per_node=2),
    collector=dict(envs=16),
    stop=dict(env_steps=500_000, eval_return=475),
)
