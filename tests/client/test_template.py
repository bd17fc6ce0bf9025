"""The example env that `hpcrl init` writes."""

from hpcrl.template.my_env import Corridor


def test_the_corridors_picture_shows_the_walker_and_the_goal():
    env = Corridor(length=3)
    env.reset()
    env.step(1)
    picture = env.render()
    white, black, green = [255, 255, 255], [0, 0, 0], [0, 160, 0]
    assert picture.shape == (32, 128, 3)
    assert picture[0, ::32].tolist() == [white, black, white, green]
