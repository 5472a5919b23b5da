"""A failure that is being retried is said once."""

import logging
import threading
import time
from types import SimpleNamespace

import pytest

from kubeletdnat.errors import FailureLog


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO)
    return lambda: [(record.levelname, record.msg, record.fields) for record in caplog.records]


def test_a_failure_is_said_once_with_its_level_and_fields(said):
    failures = FailureLog("broken", level=logging.ERROR, step="rules")
    for _ in range(3):
        failures.failed(OSError("no"))
    assert said() == [("ERROR", "broken", {"step": "rules", "error": "no", "failures": 1})]


def test_failures_that_take_turns_are_each_said_once(said):
    failures = FailureLog("broken")
    for error in "abab":
        failures.failed(error)
    assert [fields["error"] for *_, fields in said()] == ["a", "b"]


def test_a_text_that_differs_each_time_cannot_flood_the_log(said):
    failures = FailureLog("broken")
    for port in range(100):
        failures.failed(f"from port {port}")
    assert len(said()) == 5


def test_a_lasting_failure_is_said_again_with_its_count(said, monkeypatch):
    failures = FailureLog("broken", repeat=60)
    for now in (0, 59, 60, 119):
        monkeypatch.setattr("kubeletdnat.errors.time", SimpleNamespace(monotonic=lambda now=now: now))
        failures.failed("no")
    assert [fields["failures"] for *_, fields in said()] == [1, 3]


def test_the_end_is_said_once_and_only_after_a_failure(said):
    failures = FailureLog("broken", "mended")
    failures.ended()
    failures.failed("no")
    failures.failed("no")
    failures.ended()
    failures.ended()
    assert said()[1:] == [("INFO", "mended", {"failures": 2})]


def test_a_failure_that_returns_is_said_afresh(said):
    failures = FailureLog("broken")
    for _ in range(2):
        failures.failed("no")
        failures.ended()
    assert said() == [("WARNING", "broken", {"error": "no", "failures": 1})] * 2


def test_a_failure_that_flaps_is_said_once_in_its_period(said):
    failures = FailureLog("broken", "mended", repeat=60)
    for _ in range(100):
        failures.failed("no")
        failures.ended()
    assert [message for _, message, _ in said()] == ["broken", "mended"]


def test_an_end_that_two_threads_see_is_said_once(said, caplog):
    failures = FailureLog("broken", "mended")
    failures.failed("no")
    threads = [threading.Thread(target=failures.ended) for _ in range(2)]
    caplog.handler.addFilter(slow := lambda _: time.sleep(0.05) or True)
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    caplog.handler.removeFilter(slow)
    assert [message for _, message, _ in said()] == ["broken", "mended"]
