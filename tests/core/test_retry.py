import time

from hpcrl.core.restarts import RestartPolicy
from hpcrl.core.retry import Retry


def test_an_attempt_is_due_at_once_after_each_pause_and_after_a_reset():
    now = 0
    retry, due = Retry(3, lambda: now), []
    for now in range(10):
        due += [now] * retry.is_due()
        if now == 4:
            retry.reset()
    assert due == [0, 3, 5, 8]


def test_pauses_double_up_to_the_longest_and_the_last_attempt_falls_on_the_deadline(monkeypatch):
    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    assert len(list(Retry(1, lambda: sum(pauses)).attempts(13, longest_pause=4))) == 6
    assert pauses == [1, 2, 4, 4, 2]


def test_a_long_life_or_a_clean_exit_ends_a_crash_loop(monkeypatch):
    policy, now, exhausted = RestartPolicy(2), 0, []
    monkeypatch.setattr(time, "monotonic", lambda: now)
    for seconds, failed in (1, True), (60, True), (1, True), (1, False), (1, True), (1, True):
        policy.note_start()
        now += seconds
        policy.note_exit(failed=failed)
        exhausted.append(policy.is_exhausted)
    assert exhausted == [False] * 5 + [True]
