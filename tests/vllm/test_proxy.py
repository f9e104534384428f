"""`kvferry proxy` in front of scripted servers. tests/vllm/real has it in front of real ones."""

import contextlib
import http.client
import json
import select
import socket
import subprocess
import sys

import pytest

from scripted_server import WAIT_S, ScriptedServer
from servers import PROXY, Server

OFFER = {"do_remote_prefill": True, "remote_request_id": "offer"}
ROLE = {"choices": [{"delta": {"role": "assistant", "content": ""}}]}


class Client:
    def __init__(self, proxy, headers=None, **body):
        self.connection = http.client.HTTPConnection("127.0.0.1", proxy.port, timeout=WAIT_S)
        self.connection.request("POST", "/v1/completions", json.dumps(body), headers or {})
        self._reply = None

    @property
    def reply(self):
        self._reply = self._reply or self.connection.getresponse()
        return self._reply

    def has_heard(self):
        return bool(select.select([self.connection.sock], [], [], 0.3)[0])

    def answer(self):
        return self.reply.status, json.loads(self.reply.read())

    def event(self):
        line, _ = self.reply.readline(), self.reply.readline()
        return None if line == b"data: [DONE]\n" else json.loads(line.removeprefix(b"data: "))

    def rest(self):
        return list(iter(self.event, None))


def text(words, finish=None, **more):
    return {"choices": [{"text": words, "finish_reason": finish, **more}]}


def end_prefill(call, token=11):
    call.send(text(" 2nd", "length") | {"kv_transfer_params": {"sampled_token": token}}).finish()


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def p(stack):
    return stack.enter_context(ScriptedServer())


@pytest.fixture
def d(stack):
    return stack.enter_context(ScriptedServer())


@pytest.fixture
def dead(stack):
    bound = stack.enter_context(socket.socket())
    bound.bind(("127.0.0.1", 0))
    return f"http://127.0.0.1:{bound.getsockname()[1]}"


@pytest.fixture
def start(stack, tmp_path, p, d):
    def start(*options, prefill=(p.url,), decode=(d.url,)):
        command = [*PROXY, "--prefill", *prefill, "--decode", *decode, *options]
        proxy = stack.enter_context(Server(tmp_path / "proxy.log", command))
        proxy.wait_until_up(60)
        return proxy

    yield start
    if (log := tmp_path / "proxy.log").exists():
        assert "Traceback" not in log.read_text()


@pytest.fixture
def early(start, p, d):
    """Gives a streaming client and its two calls, once the proxy has asked the decode server."""
    proxy = start()

    def early(**body):
        client = Client(proxy, **{"prompt": "a", "stream": True} | body)
        return client, p.next_call(), d.next_call()

    client, prefill, decode = early()
    assert not prefill.body.get("stream")
    d.questions.get(timeout=WAIT_S)
    prefill.answer({})
    decode.accept().send(text("a", "stop")).finish()
    client.rest()
    return early


# The calls


def test_both_servers_are_called_at_once_under_a_name_that_no_client_chooses(start, p, d):
    proxy, names = start(), set()
    mine = {"kv_transfer_params": {"transfer_id": "mine", "first_token": 1, "remote_host": "h"}}
    for _ in range(2):
        headers = {"Authorization": "Bearer key"}
        client = Client(proxy, headers, prompt="a", max_tokens=9, vllm_xargs=mine, **mine)
        prefill, decode = p.next_call(), d.next_call()
        names.add(name := prefill.params["transfer_id"])
        roles = {"do_remote_decode": True, "do_remote_prefill": False}
        both = {"transfer_id": name, "standing": True}
        assert prefill.params == roles | both
        assert decode.params == {k: not v for k, v in roles.items()} | both
        for call, lengths in ((prefill, {"max_tokens": 1}), (decode, {"max_tokens": 9})):
            del call.body["kv_transfer_params"]
            assert call.body == {"prompt": "a", "vllm_xargs": {}, **lengths}
            assert call.headers["Authorization"] == "Bearer key"
        assert prefill.headers["X-Request-Id"] == decode.headers["X-Request-Id"]
        prefill.answer({})
        decode.answer(text("b"))
        assert client.answer() == (200, text("b"))
    assert len(names - {"mine"}) == 2


def test_in_turn_the_decode_server_gets_the_prefill_replys_parameters(start, p, d):
    client = Client(start("--in-turn"), prompt=[1, 2])
    p.next_call().answer({"kv_transfer_params": OFFER})
    decode = d.next_call()
    assert decode.params == OFFER
    decode.answer(text("b"))
    assert client.answer() == (200, text("b"))
    assert d.releases.empty()


def test_several_prompts_go_to_the_decode_server_alone(start, p, d):
    proxy = start()
    for body in ({"prompt": ["a", "b"]}, {"prompt": "a", "prompt_embeds": "YQ=="}):
        client = Client(proxy, **body, kv_transfer_params=OFFER)
        decode = d.next_call()
        assert decode.params is None
        decode.answer({})
        assert client.answer() == (200, {})
    assert p.calls.empty()


def test_the_least_loaded_server_is_chosen(start, stack, p, d):
    other_p, other_d = (stack.enter_context(ScriptedServer()) for _ in range(2))
    proxy = start(prefill=[p.url, other_p.url], decode=[d.url, other_d.url])
    long = Client(proxy, prompt="a" * 1000)
    busy = p.next_call(), d.next_call()
    prefilling = []
    for _ in range(3):
        client = Client(proxy, prompt="a")
        prefilling.append(other_p.next_call())
        other_d.next_call().answer({})
        client.answer()
    busy[1].answer({})
    long.answer()
    assert p.calls.empty()
    assert d.calls.empty()


def test_models_and_health_are_a_decode_servers(start):
    proxy = start()
    for path in ("/v1/models", "/health"):
        assert proxy.call(path) == (200, json.dumps({"path": path}))


@pytest.mark.parametrize("stream", [False, True])
def test_the_next_turn_of_a_session_is_told_of_the_last_and_no_client_is(start, p, d, stream):
    proxy, words = start(), ',"kv_transfer_params":{"history":1}'

    def turn(key="a", seconds=60, **body):
        client = Client(proxy, {"Authorization": key}, prompt="a", stream=stream, **body)
        prefill, decode = p.next_call(), d.next_call()
        assert decode.params["keep_history"]
        reply = text(words) | {"kv_transfer_params": {"history": {"seconds": seconds}}}
        if stream:
            decode.accept().send(reply).finish()
        else:
            decode.answer(reply)
        (heard,) = client.rest() if stream else client.answer()[1:]
        assert heard == text(words) | {"kv_transfer_params": None}
        return prefill.params.get("history")

    d.takes_first_token = False
    assert turn(session_id="chat") is None
    assert turn(session_id="other") is None
    assert turn(session_id="chat", key="b") is None
    assert turn(session_id="chat", seconds=0.5) == {"seconds": 60}
    assert turn(session_id="chat") is None


# The first token


def test_the_first_token_comes_before_the_decode_server_has_one_and_only_once(early):
    client, prefill, decode = early(max_tokens=9, min_tokens=5, stop="one more")
    assert (prefill.body["max_tokens"], prefill.body["min_tokens"]) == (2, 2)
    assert prefill.body["seed"] == decode.body["seed"]
    decode.accept()
    prefill.accept().send(text("one"))
    assert client.event() == text("one")
    end_prefill(prefill)
    decode.send(text("one"), text(" two"), text("", "stop")).finish()
    assert client.rest() == [text(" two"), text("", "stop")]


def only_token(words, **params):
    return text(words, "length") | {"kv_transfer_params": params, "system_fingerprint": "last"}


def test_prefill_ends_with_its_first_token_if_nothing_could_hold_that_back(early):
    client, prefill, decode = early(max_tokens=9, min_tokens=5)
    assert (prefill.body["max_tokens"], prefill.body["min_tokens"]) == (1, 1)
    decode.accept()
    prefill.accept().send(only_token("one", sampled_token=11)).finish()
    assert client.event() == text("one")
    decode.send(text("one"), text(" two")).finish()
    assert client.rest() == [text(" two")]


def test_a_clients_seed_is_kept_and_a_greedy_request_gets_none(early):
    for body in ({"seed": 0}, {"temperature": 0}):
        _, prefill, decode = early(**body)
        assert prefill.body.get("seed") == decode.body.get("seed") == body.get("seed")


def test_a_chats_role_comes_once(early):
    def say(words):
        return {"choices": [{"delta": {"reasoning": words}}]}

    client, prefill, decode = early()
    decode.accept().send(ROLE)
    end_prefill(prefill.accept().send(ROLE, say("one")))
    assert [client.event(), client.event()] == [ROLE, say("one")]
    decode.send(say("one two")).finish()
    assert client.rest() == [say(" two")]


def test_an_event_of_several_tokens_loses_only_the_first(early):
    def tokens(*ids):
        logprobs = {"tokens": list(map(str, ids)), "token_logprobs": [-n for n in ids]}
        return text("".join(map(str, ids)), token_ids=list(ids), logprobs=logprobs)

    client, prefill, decode = early()
    decode.accept()
    end_prefill(prefill.accept().send(tokens(1)))
    assert client.event() == tokens(1)
    decode.send(tokens(1, 2, 3)).finish()
    assert client.rest() == [tokens(2, 3)]


@pytest.mark.parametrize(
    "first",
    [
        text("one", "stop") | {"kv_transfer_params": {"sampled_token": 11}},
        only_token("one"),
        only_token("\ufffd", sampled_token=11),
        text(""),
        {"choices": [{"delta": {"content": "a", "tool_calls": [1]}}]},
    ],
    ids=["last", "of a cut prompt", "part of a character", "empty", "tool call"],
)
def test_an_event_that_the_decode_server_might_not_repeat_is_not_sent(early, first):
    client, prefill, decode = early()
    decode.accept()
    prefill.accept().send(first).finish()
    assert not client.has_heard()
    decode.send(text("own")).finish()
    assert client.rest() == [text("own")]


def test_a_decode_server_that_is_first_is_not_kept_waiting(early):
    client, prefill, decode = early()
    decode.accept().send(text("own"))
    assert client.event() == text("own")
    end_prefill(prefill.accept().send(text("late")))
    decode.finish()
    assert client.rest() == []


@pytest.mark.parametrize(
    "other", [text("uno", token_ids=[12]), text("ones", token_ids=[12]), None], ids=str
)
def test_after_another_first_token_or_a_death_the_clients_token_is_forced(early, p, d, other):
    client, prefill, decode = early()
    decode.accept()
    end_prefill(prefill.accept().send(text("one", token_ids=[11])))
    assert client.event() == text("one", token_ids=[11])
    if other:
        assert decode.send(other).is_hung_up_on()
    decode.die()
    p.next_call().answer({"kv_transfer_params": OFFER})
    again = d.next_call()
    assert again.params == OFFER | {"first_token": 11}
    again.accept().send(text("one", token_ids=[11]), text(" two")).finish()
    assert client.rest() == [text(" two")]


def test_a_stream_never_goes_on_from_another_token(early, p, d):
    client, prefill, decode = early()
    decode.accept()
    end_prefill(prefill.accept().send(text("one")))
    assert client.event() == text("one")
    decode.send(text("uno"))
    for _ in range(2):
        p.next_call().answer({})
        d.next_call().accept().send(text("uno"))
    (last,) = client.rest()
    assert "disagree" in last["error"]["message"]


def test_no_token_is_early_for_a_server_that_could_not_be_given_it(start, p, d):
    d.takes_first_token, proxy = False, start()
    for _ in range(2):
        client = Client(proxy, prompt="a", stream=True)
        prefill, decode = p.next_call(), d.next_call()
        assert "stream" not in prefill.body
        prefill.answer(text("one", "length"))
        assert not client.has_heard()
        decode.accept().send(text("own")).finish()
        assert client.rest() == [text("own")]
    assert "--enable-trace-replay" in proxy.log()


# Errors


def test_the_decode_servers_refusal_reaches_the_client_even_after_the_first_token(early, d):
    client, prefill, decode = early()
    prefill.accept().send(text("one"))
    assert not client.has_heard()
    decode.answer({"error": "too long"}, 400)
    assert client.answer() == (400, {"error": "too long"})
    assert prefill.is_hung_up_on()
    assert d.calls.empty()


def test_the_prefill_servers_refusal_reaches_the_client(start, p, d):
    client = Client(start(), prompt="a")
    decode = d.next_call()
    for _ in range(2):
        p.next_call().answer({"error": "no such model"}, 404)
    assert client.answer() == (404, {"error": "no such model"})
    assert decode.is_hung_up_on()


def test_a_server_that_is_down_is_passed_over_with_the_same_offer(start, p, d, dead):
    client = Client(start(prefill=[dead, p.url], decode=[dead, d.url]), prompt="a")
    prefill, decode = p.next_call(), d.next_call()
    assert prefill.params["transfer_id"] == decode.params["transfer_id"]
    decode.answer({})
    assert client.answer() == (200, {})


def test_a_failed_load_is_tried_again_on_another_server_but_not_for_ever(start, stack, p, d):
    other = stack.enter_context(ScriptedServer())
    other.calls, hosts = d.calls, []
    client = Client(start(decode=[d.url, other.url]), prompt="a", stream=True)
    for attempt in range(3):
        p.next_call().answer({"kv_transfer_params": OFFER})
        decode = d.next_call().accept().send(ROLE, {"error": {"code": 500, "attempt": attempt}})
        hosts.append(decode.headers["Host"])
    assert hosts[0] != hosts[1]
    assert client.answer() == (500, {"error": {"code": 500, "attempt": 2}})


@pytest.mark.parametrize("stands", [True, False])
@pytest.mark.parametrize("options", [[], ["--in-turn"]], ids=str)
def test_a_retry_takes_the_same_offer_if_it_stands(start, stack, p, d, options, stands):
    other, offer = stack.enter_context(ScriptedServer()), OFFER | {"standing": True}
    p.standing = {"offer"} if stands else set()
    client = Client(start(*options, decode=[d.url, other.url]), prompt="a")
    p.next_call().answer({"kv_transfer_params": offer})
    d.next_call().die()
    if not stands:
        p.next_call().answer({"kv_transfer_params": OFFER})
    again = other.next_call()
    assert again.params == (offer | {"retry": True} if stands else OFFER)
    again.answer(text("b"))
    assert client.answer() == (200, text("b"))
    assert p.calls.empty()
    assert other.releases.empty() if stands else other.releases.get(timeout=WAIT_S)


def test_a_stream_that_breaks_off_ends_in_an_error_and_no_part_of_an_event(early):
    client, _, decode = early()
    decode.accept().send(text("own")).send_text('data: {"choi')
    assert client.event() == text("own")
    decode.die()
    (last,) = client.rest()
    assert last["error"]["code"] == 502


def test_a_client_that_hangs_up_is_gone_from_both_servers_and_its_offer_is_released(early, d):
    client, prefill, decode = early()
    client.connection.close()
    assert prefill.is_hung_up_on()
    assert decode.is_hung_up_on()
    assert d.releases.get(timeout=WAIT_S) == decode.params | {"release": True}


@pytest.mark.parametrize("n", [3, 3.0, "3"], ids=repr)
def test_choices_are_called_in_turn_and_released_at_the_end(start, p, d, n):
    client, offer = Client(start(), prompt="a", n=n), OFFER | {"standing": True}
    prefill = p.next_call()
    assert "n" not in prefill.body
    assert d.calls.empty()
    prefill.answer({"kv_transfer_params": offer})
    decode = d.next_call()
    assert json.dumps([decode.body["n"], decode.params["choices"]]) == "[3, 3]"
    decode.answer({})
    assert client.answer() == (200, {})
    assert d.releases.get(timeout=WAIT_S) == offer | {"release": True}


def test_a_release_goes_on_to_a_server_that_takes_it(start, stack, p, d):
    sick = stack.enter_context(ScriptedServer())
    sick.release_status, sick.calls = 503, d.calls
    for urls in ([sick.url, d.url], [d.url, sick.url]):
        client = Client(start(decode=urls), prompt="a")
        decode = d.next_call()
        client.connection.close()
        assert d.releases.get(timeout=WAIT_S) == decode.params | {"release": True}


def test_a_death_between_the_first_two_tokens_is_tried_again(early, p, d):
    client, prefill, decode = early()
    decode.accept()
    end_prefill(prefill.accept().send(text("one", token_ids=[11])))
    assert client.event() == text("one", token_ids=[11])
    decode.send(text("one", token_ids=[11])).die()
    p.next_call().answer({"kv_transfer_params": OFFER})
    d.next_call().accept().send(text("one", token_ids=[11]), text(" two")).finish()
    assert client.rest() == [text(" two")]


def test_an_error_that_is_no_json_becomes_one_event(early, p, d):
    client, prefill, decode = early()
    decode.accept()
    end_prefill(prefill.accept().send(text("one")))
    assert client.event() == text("one")
    decode.die()
    p.next_call().answer(b"<html>\n\nforbidden", 403)
    (last,) = client.rest()
    assert (last["error"]["code"], last["error"]["message"]) == (403, "<html>\n\nforbidden")


def test_a_body_that_is_not_in_its_encoding_is_the_clients_fault(start):
    proxy = start()
    for _ in range(2):  # by the second reply, anything about the first is in the log
        status, reply = Client(proxy, {"Content-Encoding": "gzip"}, prompt="a").answer()
        assert (status, "Content-Encoding" in reply["error"]["message"]) == (400, True)


def test_a_bad_body_and_a_dead_server_get_errors_that_say_so(start, dead):
    proxy = start("--max-body-bytes", "100", prefill=[dead], decode=[dead])
    for body, wanted, cause in [
        (["prompt"], 400, "JSON object"),
        ({"prompt": "a" * 100}, 413, "longer than 100 bytes"),
        ({"prompt": "a"}, 502, "did not answer"),
        ({}, 502, "did not answer"),
    ]:
        status, reply = proxy.call("/v1/completions", body)
        assert (status, cause in reply) == (wanted, True)


def test_a_bad_command_line_names_its_fault(dead):
    good = ["--prefill", dead, "--decode", dead]
    for options, cause in [
        (["--prefill", "127.0.0.1:1", "--decode", dead], "http://HOST:PORT"),
        ([*good, "--max-body-bytes", "0"], "positive"),
        ([*good, "--port", "70000"], "cannot listen"),
    ]:
        result = subprocess.run([sys.executable, *PROXY, *options], capture_output=True, timeout=60)
        assert result.returncode
        assert cause in result.stderr.decode()
