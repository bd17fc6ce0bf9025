import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from hpcrl.config import ModelConfig
from hpcrl.core.errors import SpaceError
from hpcrl.envs import MASK, Spec
from hpcrl.models.encoder import make_encoder

TWO = spaces.Discrete(2)


def encoded(space, value, **model):
    torch.manual_seed(0)
    spec = Spec.of(space, TWO)
    encoder = make_encoder(spec, ModelConfig(**model))
    return encoder.describe()["observation"], encoder(
        {"observation": torch.tensor(spec.checked("observation", [value]))}
    )


@pytest.mark.parametrize("shape", [(40, 40), (40, 40, 3), (3, 40, 40), (4, 40, 40, 3), (4, 3, 40, 40)])
@pytest.mark.parametrize(
    ("dtype", "high"), [("float32", 1), ("float64", 255), ("int32", 255), ("uint16", 4095)]
)
def test_a_picture_gives_the_same_features_in_any_type(shape, dtype, high):
    picture = np.random.default_rng(0).integers(2, size=shape)
    how, features = encoded(spaces.Box(0, high, shape, dtype), picture * high)
    assert "CNN" in how
    torch.testing.assert_close(features, encoded(spaces.Box(0, 255, shape, np.uint8), picture * 255)[1])


def test_stacked_colour_frames_are_channels_of_one_picture():
    frames = np.random.default_rng(0).integers(256, size=(2, 40, 44, 3))
    channels = frames.transpose(0, 3, 1, 2).reshape(6, 40, 44)
    stacked, plain = (encoded(spaces.Box(0, 255, one.shape, np.uint8), one)[1] for one in (frames, channels))
    torch.testing.assert_close(stacked, plain)


def test_a_table_of_unbounded_numbers_is_no_picture():
    assert "CNN" not in encoded(spaces.Box(-np.inf, np.inf, (40, 40)), np.zeros((40, 40)))[0]


def test_a_value_that_its_type_cannot_hold_is_not_wrapped_around():
    with pytest.raises(SpaceError, match="300, which the type uint8"):
        Spec.of(spaces.Box(0, 255, (1,), np.uint8), TWO).batch([[300]])


@pytest.mark.parametrize(
    ("actions", "mask", "flags"),
    [
        (spaces.MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1])), [0, 1, 1, 0, 1]),
        (spaces.MultiDiscrete([2, 3]), [0, 1, 1, 0, 1], [0, 1, 1, 0, 1]),
        (spaces.MultiDiscrete([2, 2]), (np.int8([0, 1]), np.int8([0, 0])), [0, 1, 1, 1]),
        (spaces.MultiBinary(3), np.int8([0, 1, 2]), [1, 0, 0, 1, 1, 1]),
        (spaces.Tuple([TWO, spaces.Box(0, 1), TWO]), (np.int8([1, 0]), None, None), [1, 0, 1, 1]),
        (spaces.Dict(a=TWO, b=TWO), dict(b=np.int8([1, 0]), a=np.int8([0, 1])), [0, 1, 1, 0]),
    ],
)
def test_masks_are_read_as_gymnasium_reads_them(actions, mask, flags):
    assert Spec.of(TWO, actions, masked=True).batch([0], [mask])[MASK].tolist() == [flags]


def test_a_tuple_of_masks_in_the_observation_is_obeyed():
    masks = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])
    space, mask = spaces.Dict(x=TWO, action_mask=masks), (np.int8([0, 1]), np.int8([1, 0, 1]))
    spec, one = Spec.of(space, spaces.MultiDiscrete([2, 3])), dict(x=0, action_mask=mask)
    vector = gymnasium.vector.utils.concatenate(
        space, [one], gymnasium.vector.utils.create_empty_array(space)
    )
    assert spec.batch([one])[MASK].tolist() == spec.from_vector(vector)[MASK].tolist() == [[0, 1, 1, 0, 1]]


@pytest.mark.parametrize(
    ("shape", "value", "stored"),
    [
        ((36, 36), 200.5, 200),
        ((36, 36), 1.0, 1),
        ((36, 36), 0.9, None),
        ((2,), 200.0, 200),
        ((2,), 200.5, None),
    ],
)
def test_floats_in_a_space_of_bytes_are_refused_if_the_cast_would_destroy_them(shape, value, stored):
    spec = Spec.of(spaces.Box(0, 255, shape, np.uint8), spaces.Discrete(2))
    if stored is None:
        with pytest.raises(SpaceError, match="cannot hold"):
            spec.batch([np.full(shape, value)])
    else:
        assert (spec.batch([np.full(shape, value)])["observation"] == stored).all()
