from ding.config import parallel_transform

commander = dict(
    policy=dict(policy_type="IL", learn=dict(train_iteration=6, batch_size=32)),
    collector_cfg=dict(
        env_kwargs=dict(env_type="cartpole", evaluator_env_num=3, evaluator_episode_num=2, eval_stop_val=150)
    ),
    replay_buffer_cfg=dict(agent=dict(meta_maxlen=5000, max_reuse=6)),
)
somewhere = dict(host="auto", port="auto")
main_config = parallel_transform(
    dict(
        coordinator=dict(commander=commander), learner0=somewhere, collector0=somewhere, collector1=somewhere
    )
)
