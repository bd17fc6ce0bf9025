"""Clones the scripted army from its recorded battles. It is the second step of docs/tutorials/smax.md."""

from parts import smax

config = dict(
    name="smax-clone",
    env=smax.env,
    model=smax.model,
    algo=dict(
        name="team_bc",
        dataset="smax-army.h5",
        learning_rate=3e-3,
        unroll_steps=16,
        batch_size=512,
        epochs=4,
        validation_share=0.05,
    ),
    eval=dict(every_steps=None),
    stop=dict(updates=600),
)
