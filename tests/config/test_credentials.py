"""Which values of a config count as credentials. All those here are made up."""

import math

import pytest

from hpcrl.client.sweep import folder_name
from hpcrl.config.arguments import stored
from hpcrl.config.changes import describe
from hpcrl.config.credentials import hidden, hidden_in, shareable


@pytest.mark.parametrize(
    "key",
    ["token", "key", "HF_TOKEN", "apiKey", "openai_key", "PGPASSWORD", "client_secret", "aws_access_key_id",
     "auth", "credentials.user", "headers.X-Api-Key", "headers.Authorization"],
)  # fmt: skip
def test_a_value_is_hidden_by_its_key(key):
    assert hidden("FAKE-VALUE-1", f"env.kwargs.{key}") == "***"


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ("redis://me:p@ss@localhost:1/0", "redis://***@localhost:1/0"),
        (
            "http://localhost/a?level=2&access_token=abc&b=1",
            "http://localhost/a?level=2&access_token=***&b=1",
        ),
        ("host=localhost password=abc;port=1", "host=localhost password=***;port=1"),
        ('{"token": "abc"}', '{"token": "***"}'),
        ("sim --token abc --level 2", "sim --token *** --level 2"),
        (["--api-key", "abc", "--level", "2"], ["--api-key", "***", "--level", "2"]),
        ("Bearer abc123abc", "Bearer ***"),
        ("hf_" + "a" * 30, "***"),
        ("sk-" + "a" * 30, "***"),
        (
            [dict(kwargs=dict(auth=["me", "abc"], password=1234))],
            [dict(kwargs=dict(auth=["***"] * 2, password="***"))],
        ),
    ],
)
def test_a_value_is_hidden_by_its_shape_and_at_any_depth(value, shown):
    assert hidden(value, "env.kwargs.server") == shown


def test_ordinary_values_stay():
    values = dict(
        num_tokens=8, max_token=8, n_credentials=5, pool_token="cls",
        obs_key="image", key="observation.state", image_keys=["Camera0-rgb"],
        door_key="red", pad_token="<pad>", use_auth=True, token=None, author="me", monkey="Bonobo-12",
        keyboard="QWERTY-105", password_file="/etc/pw", url="http://localhost:80/a@b?level=2", secret=42,
        factory="auth:Env", text="Basic training", tokenizer="gpt2-large", name="task-" + "a" * 30,
    )  # fmt: skip
    assert hidden(values) == values


def test_a_pods_variables_are_left_out_and_messages_and_names_have_no_credentials():
    pod = dict(cpu="2", env=dict(A="b"), volumes=[dict(name="c")])
    config = dict(env=dict(kwargs=dict(token="ab/cd+ef")), kubernetes=pod | dict(learner=pod))
    assert shareable(config) == dict(
        env=dict(kwargs=dict(token="***")), kubernetes=dict(cpu="2", learner=dict(cpu="2"))
    )
    assert hidden_in("token=ab_cd+ef,seed=0", config) == "token=***,seed=0"
    changes = {"env.kwargs.token": ("a", "b"), "kubernetes.env.A": (None, "b"), "seed": (0, 1)}
    assert (
        describe(changes) == "env.kwargs.token: '***' -> '***', kubernetes.env.A: None -> '***', seed: 0 -> 1"
    )


def test_the_marks_of_a_stored_value_are_not_taken_for_a_credential():
    kwargs = stored(dict(names={0: "Level-One-A", 1: math.sqrt}, sort_key=math.sqrt), "model.kwargs")
    assert hidden(kwargs, "model.kwargs") == kwargs


@pytest.mark.parametrize(
    "value",
    [
        dict(token=b"FAKE-1234"),
        dict(headers={b"token": "FAKE-1234"}),
        dict(urls={"ftp://me:FAKE-1234@localhost"}),
    ],
)
def test_a_credential_is_hidden_in_any_type_of_value(value):
    assert "FAKE" not in repr(hidden(stored(value, "env.kwargs")))
    assert "FAKE" not in folder_name({"env.kwargs": value})
