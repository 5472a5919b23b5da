"""The clauses of list-then-watch that need a server which misbehaves to order."""

import logging
import socket
import threading
import time

import pytest

from kubeletdnat.cluster import watch
from kubeletdnat.cluster.api.client import Client
from kubeletdnat.errors import ApiError
from tests.integration.api_follower import Follower
from tests.integration.scripted_api import (
    DROP,
    END,
    HANG,
    TOKEN,
    ScriptedApi,
    answer,
    bookmark,
    drip,
    error,
    event,
    failure,
    line,
    page,
    stream,
)
from tests.lab import Lab, eventually, node

A, B = node("a", "10.1.1.11"), node("b", "10.1.1.12")


@pytest.fixture(scope="module")
def host():
    with Lab() as lab:
        yield lab.host("scripted")


@pytest.fixture
def server(lab, host, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "directory", tmp_path)
    return ScriptedApi(lab, host)


def follow(server, *replies, **options):
    """Lists a and b at version 10, then takes a step for each reply."""
    server.script(page(10, A, B), *replies)
    follower = Follower(server.host, server.kubeconfig, **options)
    follower.pauses = follower.steps(1 + len(replies))[1:]
    return follower


def list_all(server, timeout):
    with server.host.enter():
        return watch.list_all(Client(str(server.kubeconfig), None, None), watch.nodes(), timeout)


# Lists


def test_an_empty_cluster_is_delivered_and_so_is_each_later_list(server):
    server.script(page(10), failure(410), page(20))
    follower = Follower(server.host, server.kubeconfig)
    follower.steps(3)
    assert follower.deliveries == [{}, {}]


@pytest.mark.parametrize(
    "second_page",
    [
        failure(500),
        failure(410),
        [DROP],
        [page(20, B)[0][:-10], DROP],
        answer(200, b"<html>"),
        answer(200, {"kind": "Status", "metadata": {"resourceVersion": "20"}}),
        answer(200, {"metadata": {}, "items": []}),
        page(20, more="two"),
    ],
    ids=["500", "410", "dropped", "cut", "html", "no-items", "no-version", "endless"],
)
def test_a_failed_second_page_delivers_nothing_and_the_list_starts_over(server, second_page):
    follower = follow(server, failure(410))
    server.script(page(20, A, more="two"), second_page, page(30, A, more="two"), page(30, B))
    assert follower.steps()[0] > 0
    assert (follower.story(), follower.failures) == (["+a +b"], ["list"])
    follower.steps()
    assert follower.story() == ["+a +b", ""]
    assert server.asked()[2:] == ["list", "list two", "list", "list two"]


def test_a_malformed_or_nameless_node_fails_neither_its_page_nor_the_stream(server):
    malformed = {"metadata": {"name": "odd"}, "status": {"addresses": 7}}
    nameless = line("ADDED", {"metadata": {"resourceVersion": "12"}})
    server.script(page(10, malformed, {}, None, A), stream(event("ADDED", 11, "c"), nameless), [DROP])
    follower = Follower(server.host, server.kubeconfig)
    follower.steps(3)
    assert follower.story() == ["+a +odd", "+c"]
    assert follower.deliveries[0]["odd"].defect
    assert server.asked() == ["list", "watch 10", "watch 12"]


def test_a_due_list_ends_even_a_watch_that_the_server_would_not(server):
    def bookmarks_for_ever():
        yield stream()[0]
        for version in range(11, 1000):
            yield stream(bookmark(version))[1]
            time.sleep(0.05)

    follower = follow(server, bookmarks_for_ever(), page(5, A), relist_period=1)
    assert (follower.story(), follower.failures) == (["+a +b", "-b"], [])
    assert server.asked() == ["list", "watch 10", "list"]


def test_a_routine_list_that_fails_does_not_stop_the_watch(server):
    def outlasts_the_period():
        yield stream()[0]
        time.sleep(1.2)
        yield END

    replies = outlasts_the_period(), failure(429), stream(event("ADDED", 11, "c"))
    follower = follow(server, *replies, relist_period=1)
    assert (follower.story(), follower.failures) == (["+a +b", "+c"], ["list"])
    assert server.asked() == ["list", "watch 10", "list", "watch 10"]

    server.script(outlasts_the_period(), page(20, A))
    follower.steps(2)
    assert follower.story()[-1] == "-b -c"


# Watches


@pytest.mark.parametrize(
    "gone",
    [
        failure(410),
        stream(error(410)),
        stream(error(504, details={"causes": [{"reason": "ResourceVersionTooLarge"}]})),
    ],
    ids=["status", "event", "too-large"],
)
def test_a_version_that_is_gone_leads_to_a_list_and_to_what_was_deleted_in_the_gap(server, gone):
    follower = follow(server, gone, page(20, A))
    assert (follower.story(), follower.failures) == (["+a +b", "-b"], [])
    assert server.asked() == ["list", "watch 10", "list"]


def test_a_server_that_has_gone_back_in_time_is_listed_again_and_is_asked_within_a_minute(server):
    follower = follow(server, stream(bookmark(100)))
    server.version = 99
    server.script(page(99, A))
    follower.steps(2)
    assert (follower.story(), follower.failures) == (["+a +b", "-b"], [])
    assert server.asked() == ["list", "watch 10", "list"]
    assert int(server.seen[1].query["timeoutSeconds"]) < 55


def test_a_clean_end_resumes_from_the_last_event_or_bookmark_with_no_list(server):
    follower = follow(server, stream(event("ADDED", 11, "c")), stream(bookmark(15)), stream(bookmark(16)))
    assert server.asked() == ["list", "watch 10", "watch 11", "watch 15"]
    assert (follower.story(), follower.failures, follower.pauses) == (["+a +b", "+c"], [], [0, 0, 0])
    assert server.seen[1].query["allowWatchBookmarks"] == "true"


def test_an_event_split_inside_a_character_applies_and_two_in_a_chunk_come_together(server):
    split = event("ADDED", 11, "c", labels={"city": "東京"})
    cut = split.index("東".encode()) + 1
    shared = event("DELETED", 12, "a") + event("ADDED", 13, "d")
    assert follow(server, stream(split[:cut], split[cut:], shared)).story() == ["+a +b", "+c", "-a +d"]


@pytest.mark.parametrize("end", [END, DROP], ids=["clean", "dropped"])
def test_a_cut_event_does_not_move_the_version(server, end):
    cut = event("ADDED", 11, "c") + event("DELETED", 12, "a")[:-2]
    follower = follow(server, stream(cut, then=end), stream(event("DELETED", 12, "a")))
    assert server.asked() == ["list", "watch 10", "watch 11"]
    assert (follower.story(), follower.failures) == (["+a +b", "+c", "-a"], ["watch"])


def test_an_event_is_delivered_while_the_stream_is_still_open(server):
    follower = follow(server)

    def reply():
        yield from stream(event("ADDED", 11, "c"))[:-1]
        eventually(follower.story, equals=["+a +b", "+c"])
        yield END

    server.script(reply())
    follower.steps()
    assert follower.failures == []


@pytest.mark.parametrize("garbage", [b"<html>\n", line("ERROR", {})], ids=["html", "empty-error"])
def test_garbage_leads_to_a_list_after_the_events_before_it(server, garbage):
    follower = follow(server, stream(event("ADDED", 11, "c") + garbage), page(20, A))
    assert server.asked() == ["list", "watch 10", "list"]
    assert (follower.story(), follower.failures) == (["+a +b", "+c", "-b -c"], ["watch"])


@pytest.mark.parametrize(
    "silence",
    [
        lambda: [HANG],
        lambda: stream(then=HANG),
        lambda: drip(b"HTTP/1.1 200 OK\r\nSlow:"),
        lambda: drip(b"HTTP/1.1 200 OK\r\n\r\n{"),
    ],
    ids=["no-headers", "headers-only", "dripping-headers", "dripping-event"],
)
def test_silence_ends_at_our_own_deadline_and_the_watch_resumes(server, silence):
    # The silence bounds each TLS handshake too, and on busy cores one can take a second.
    follower = follow(server, silence(), stream(event("ADDED", 11, "c")), silence=3)
    assert server.asked() == ["list", "watch 10", "watch 10"]
    assert (follower.story(), follower.failures) == (["+a +b", "+c"], ["watch"])


@pytest.mark.parametrize(
    "nothing", [stream(), stream(bookmark(10)), [DROP]], ids=["empty", "same-version", "dropped"]
)
def test_a_watch_that_ends_at_once_with_nothing_does_not_spin(server, nothing):
    follower = follow(server)
    pauses = []
    for _ in range(25):
        server.script(nothing)
        began = time.monotonic()
        [pause] = follower.steps()
        if pause == 0:  # on busy cores a TLS handshake can take a second, which is not "at once"
            assert time.monotonic() - began >= 1
            pauses.clear()
        else:
            pauses.append(pause)
        if len(pauses) == 5:
            break
    assert len(pauses) == 5
    assert pauses == sorted(pauses)
    assert pauses[-1] >= 4


def test_a_list_that_is_stale_at_once_does_not_spin(server):
    assert follow(server, *[failure(410), page(10, A, B)] * 5).pauses[-2] >= 4


def test_retry_after_is_honoured_and_a_busy_server_is_spared_a_list(server):
    busy = [failure(429, "Retry-After: 7"), stream(error(429, details={"retryAfterSeconds": 7}))]
    follower = follow(server, *busy, *busy, failure(503, "Retry-After: 7"))
    assert all(7 <= pause < 8 for pause in follower.pauses)
    assert server.asked() == ["list"] + ["watch 10"] * 5


def test_backoff_grows_until_a_watch_works(server):
    pauses = follow(server, *[failure(429)] * 8, stream(bookmark(11)), failure(500)).pauses
    assert 15 <= pauses[7] <= 30
    assert 0 < pauses[-1] <= 0.5


def test_watches_that_are_always_turned_down_fall_back_on_lists(server):
    follower = follow(server, *[failure(500)] * 3, page(20, A))
    assert follower.story() == ["+a +b", "-b"]


def test_a_redirect_is_not_followed(server):
    server.script(answer(307, b"", "Location: /elsewhere"), page(10, A))
    with pytest.raises(ApiError, match="HTTP 307"):
        list_all(server, 0)
    assert server.asked() == ["list"]


def test_an_outage_is_logged_once_and_so_is_its_end_without_the_token(server, caplog):
    caplog.set_level(logging.INFO, "kubeletdnat")
    follower = follow(server, *[failure(429, message=f"no room for {TOKEN}")] * 20, stream(bookmark(11)))
    assert follower.failures == ["watch"] * 20
    assert caplog.messages == ["watch failed; trying again", "watch works again"]
    assert caplog.records[0].fields["error"] == "cannot watch nodes: HTTP 429: no room for [token]"
    assert caplog.records[1].fields["failures"] == 20


def test_contact_is_noted_for_good_answers_only_and_promises_outlast_the_silence(server):
    follower = follow(server, failure(500), silence=500)
    assert follower.contacts == 1
    assert follower.promises[-1] > 500
    server.script(stream(bookmark(11)))
    follower.steps()
    assert follower.contacts == 3


# One-shot lists


def test_a_one_shot_list_waits_as_told_and_tries_again(server):
    server.script(failure(429, "Retry-After: 1"), page(10, A, more="two"), failure(410), page(20, B))
    assert list(list_all(server, 60)) == ["b"]
    assert server.seen[1].time - server.seen[0].time >= 1


def test_a_timeout_of_zero_is_one_attempt(server):
    server.script(failure(503), page(10, A))
    with pytest.raises(ApiError, match="HTTP 503"):
        list_all(server, 0)
    assert server.asked() == ["list"]


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nSlow:", b"HTTP/1.1 200 OK\r\n\r\n{"], ids=["headers", "body"]
)
@pytest.mark.timeout(30)
def test_a_one_shot_list_gives_up_on_a_dripping_server_and_leaves_no_thread(server, start):
    server.script(drip(start))
    with pytest.raises(ApiError, match=r"gave up after 0\.5s: cannot list nodes at .*: no answer in time"):
        list_all(server, 0.5)
    eventually(request_threads, equals=[])


def test_a_call_that_dns_delays_past_its_deadline_is_never_sent(server, monkeypatch):
    answered, resolve = threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *args: answered.wait(30) and resolve(*args))
    with server.host.enter(), pytest.raises(ApiError, match="no answer in time"):
        Client(str(server.kubeconfig), None, None).call("DELETE", "/api/v1/nodes/a", timeout=0.2)
    answered.set()
    eventually(request_threads, equals=[])
    assert server.seen == []


def request_threads():
    return [thread for thread in threading.enumerate() if thread.name == "api-request"]
