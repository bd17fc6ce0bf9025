"""A collector: it steps envs and sends the unrolls to the learner ranks."""
