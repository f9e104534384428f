"""Real servers of a dense model, behind SGLang's router, against one server by itself.

They run on a GPU if there is one, in SGLang's deterministic mode, and otherwise in float32.
"""

import concurrent.futures
import contextlib
import http.client
import json
import re
import select

import pytest

import checkpoints
from fleet import (
    ADMIN_KEY,
    HAS_GPU,
    Fleet,
    Refused,
    assert_all_is_freed,
    body_of,
    distance,
    generate,
    tokens_held,
    until,
)
from processes import DIRECT, free_port

TOLERANCE = 0.05 if HAS_GPU else 0.001
# Around the edges of the pages and of a chunk.
LENGTHS = (1, 2, 16, 17, 63, 64, 65, 512, 513, 1100, *([3000, 8000] if HAS_GPU else []))
LONG = 6000 if HAS_GPU else 1600
TIMEOUT_S = 8
PREFILLS = ("pages of 1", "pages of 64")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    model = checkpoints.write(folder / "model", "dense")
    other = checkpoints.write(folder / "other", "dense", seed=2)
    exact = ["--enable-deterministic-inference"] if HAS_GPU else ["--dtype", "float32"]
    with contextlib.closing(Fleet(folder)) as fleet:
        fleet.serve("alone", model, *exact)
        for name in PREFILLS:
            port = fleet.metrics_ports[name] = free_port()
            options = {"mode": "prefill", "kvferry": {"metrics": f"127.0.0.1:{port}"}}
            fleet.serve(name, model, *exact, "--page-size", name.split()[-1], **options)
        radix = ["--page-size", "16", "--disaggregation-decode-enable-radix-cache"]
        # For requests that name their hand-over, and so no prefill server.
        fleet.bootstrap_ports["decode"] = fleet.bootstrap_ports[PREFILLS[0]]
        admin = ["--admin-api-key", ADMIN_KEY]
        fleet.serve("decode", model, *exact, *radix, *admin, mode="decode")
        impatient = {"SGLANG_DISAGGREGATION_WAITING_TIMEOUT": str(TIMEOUT_S)}
        fleet.serve("stranger", other, *exact, *admin, mode="decode", **impatient)

        command = ["-m", "sglang_router.launch_router", "--pd-disaggregation", "--disable-retries"]
        for name in PREFILLS:
            command += ["--prefill", fleet[name].url, str(fleet.bootstrap_ports[name])]
        command += ["--decode", fleet["decode"].url, "--policy", "round_robin"]
        metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
        fleet.start("router", [*command, *metrics, "--prefill-policy", "random"])
        command = ["-m", "kvferry", "proxy"]
        for role, name in (("prefill", PREFILLS[0]), ("decode", "decode")):
            command += [f"--{role}", fleet[name].url, f"--{role}-engine", "sglang"]
        fleet.start("proxy", command)
        until(lambda: fleet["router"].call("/workers")[1].count('"is_healthy":true') == 3, 120)
        # The first requests compile kernels, which would use up the tests' patience.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            calls = [pool.submit(fleet.hand_over, name, "decode", [5] * 600) for name in PREFILLS]
            for call in (pool.submit(generate, fleet["alone"], [5] * 600), *calls):
                call.result()
        yield fleet


@pytest.fixture
def check(fleet, record_property):
    """Holds a reply against the single server's. Afterwards, no server may hold a page."""
    distances = []

    def check(reply, prompt):
        alone = generate(fleet["alone"], prompt)
        distances.append(distance(reply, alone))
        assert reply.tokens == alone.tokens
        assert distances[-1] <= TOLERANCE

    yield check
    record_property("distances", distances)
    assert_all_is_freed(*(fleet[name] for name in (*PREFILLS, "decode")))


def sent_bytes(fleet, name):
    page = DIRECT.open(f"http://127.0.0.1:{fleet.metrics_ports[name]}/metrics").read().decode()
    return sum(map(float, re.findall(r"^kvferry_payload_bytes_total\S* (\S+)$", page, re.M)))


@contextlib.contextmanager
def asking(server, body):
    """A client that hangs up when it leaves."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 120)) as client:
        client.request("POST", "/generate", json.dumps(body), {"Content-Type": "application/json"})
        yield client


def answer_to(client, seconds=20):
    assert select.select([client.sock], [], [], seconds)[0], "there was no answer"
    return client.getresponse().read().decode()


@pytest.mark.parametrize("prefill", PREFILLS)
def test_a_pair_gives_a_single_servers_reply(fleet, check, prompt, prefill):
    for tokens in map(prompt, LENGTHS):
        check(fleet.hand_over(prefill, "decode", tokens), tokens)


def test_a_zeroed_token_shows(fleet, prompt, record_property):
    tokens = prompt(40)
    spoilt = fleet.hand_over(PREFILLS[0], "decode", tokens, probe="full")
    record_property("distances", [gap := distance(spoilt, generate(fleet["alone"], tokens))])
    assert gap > TOLERANCE


def test_the_router_spreads_sixteen_at_once_over_two_prefill_servers(fleet, check, prompt, draw):
    before = [sent_bytes(fleet, name) for name in PREFILLS]
    prompts = [prompt(draw.randrange(1, LONG // 4)) for _ in range(32)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(lambda tokens: generate(fleet["router"], tokens), prompts))
    for reply, tokens in zip(replies, prompts, strict=True):
        check(reply, tokens)
    assert all(sent_bytes(fleet, name) > old for name, old in zip(PREFILLS, before, strict=True))


@pytest.mark.parametrize("prefill", PREFILLS)
def test_the_decode_servers_prefix_does_not_travel(fleet, check, prompt, prefill):
    token_bytes = checkpoints.TOKEN_VALUES * (2 if HAS_GPU else 4)
    first = prompt(208)
    # The prefixes end within a page of 64, and the last is the whole prompt.
    for tokens, moved in ((first, 208), (first[:150] + prompt(90), 240 - 144), (first, 0)):
        expected = sent_bytes(fleet, prefill) + moved * token_bytes
        check(fleet.hand_over(prefill, "decode", tokens), tokens)
        until(lambda expected=expected: sent_bytes(fleet, prefill) == expected, 5)


def test_chunks_arrive_while_prefill_runs(fleet, check, prompt):
    tokens = prompt(LONG)
    check(fleet.hand_over(PREFILLS[1], "decode", tokens, probe="watch", rid="watched"), tokens)
    assert "watched has its first token and not its last" in fleet["decode"].log()


def test_a_room_can_be_used_again(fleet, check, prompt):
    first, second = prompt(70), prompt(70)
    for tokens in (first, second, first, first):
        check(fleet.hand_over(PREFILLS[0], "decode", tokens, room=7), tokens)


@pytest.mark.parametrize("reached", [PREFILLS[0], "decode"])
def test_a_request_that_reached_one_server_leaves_no_later_one_waiting(
    fleet, check, prompt, reached
):
    body = body_of(prompt(70), **fleet.room_at(PREFILLS[0]))
    with asking(fleet[reached], body | {"rid": f"only {reached}"}) as client:
        until(lambda: tokens_held(fleet[reached]) > 0)
        fleet[reached].call("/abort_request", {"rid": f"only {reached}"})
        assert "Aborted" in answer_to(client)
    for _ in range(2):
        with asking(fleet[PREFILLS[0]], body) as first, asking(fleet["decode"], body) as second:
            for client in (first, second):
                assert re.search("Aborted|cancelled|another bootstrap_room", answer_to(client))


def test_requests_that_share_a_room_get_their_own_caches(fleet, check, prompt):
    prompts = [prompt(70) for _ in range(6)]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(fleet.hand_over, PREFILLS[0], "decode", p, room=8) for p in prompts]
    for call, tokens in zip(calls, prompts, strict=True):
        check(call.result(), tokens)


@pytest.mark.parametrize("guess", ["prompt", "salt"])
def test_a_guessed_room_neither_gets_nor_cancels_a_hand_over(fleet, check, prompt, guess):
    tokens, room = prompt(70), fleet.room_at(PREFILLS[0])
    decode, own = fleet["decode"], {"cache_salt": "secret", **room}
    theirs = body_of(prompt(70), **own) if guess == "prompt" else body_of(tokens, **room)
    with asking(fleet[PREFILLS[0]], body_of(tokens, **own)) as prefilling:
        with asking(decode, theirs | {"rid": guess}) as guesser:
            until(lambda: tokens_held(decode) > 70)
            assert not select.select([guesser.sock, prefilling.sock], [], [], 1)[0]
            decode.call("/abort_request", {"rid": guess})
            assert "Aborted" in answer_to(guesser)
        check(generate(decode, tokens, **own), tokens)


def test_another_prompt_under_one_transfer_id_is_refused(fleet, check, prompt):
    named = {"custom_params": {"kvferry": {"transfer_id": "one name"}}}
    options = {"sampling": named, **fleet.room_at(PREFILLS[0])}
    with asking(fleet[PREFILLS[0]], body_of(prompt(70), **options)):
        with pytest.raises(Refused, match="another prompt"):
            generate(fleet["decode"], prompt(70), **options)
        with pytest.raises(Refused, match="used before"):
            generate(fleet["decode"], prompt(70), **options)


@pytest.mark.parametrize("server", [PREFILLS[0], "decode"])
def test_room_zero_is_refused(fleet, check, prompt, server):
    with pytest.raises(Refused, match="bootstrap_room must be"):
        generate(fleet[server], prompt(9), **fleet.room_at(PREFILLS[0], 0))


@pytest.mark.parametrize("aborted", [PREFILLS[1], "decode"])
def test_an_abort_on_one_server_frees_both(fleet, check, prompt, aborted):
    names = PREFILLS[1], "decode"
    body = body_of(prompt(LONG), rid=f"aborted on {aborted}", **fleet.room_at(names[0]))
    with asking(fleet[aborted], body) as client:
        until(lambda: tokens_held(fleet[aborted]) > 0)
        fleet[aborted].call("/abort_request", {"rid": body["rid"]})
        assert "Aborted" in answer_to(client)
    with asking(fleet[next(name for name in names if name != aborted)], body) as client:
        assert re.search("Aborted|cancelled", answer_to(client))


def test_aborts_at_any_moment_harm_no_other_request(fleet, check, prompt, draw):
    def abort(number, tokens, after_s):
        prefill = PREFILLS[number % 2]
        body = body_of(tokens, rid=f"{number} of many", **fleet.room_at(prefill))
        with asking(fleet[prefill], body) as first, asking(fleet["decode"], body) as second:
            select.select([second.sock], [], [], after_s)
            fleet[("decode", prefill)[number // 2 % 2]].call("/abort_request", {"rid": body["rid"]})
            answer_to(first, 100)
            return bool(re.search("Aborted|cancelled", answer_to(second, 100)))

    longest_s = 0.1 if HAS_GPU else 2
    prompts = [prompt(draw.randrange(1, LONG // 4)) for _ in range(12)]
    with (
        concurrent.futures.ThreadPoolExecutor(6) as leaving,
        concurrent.futures.ThreadPoolExecutor(3) as staying,
    ):
        aborts = [
            leaving.submit(abort, number, prompt(LONG // 2), draw.uniform(0, longest_s))
            for number in range(48 if HAS_GPU else 16)
        ]
        replies = list(staying.map(lambda tokens: generate(fleet["router"], tokens), prompts))
    assert sum(call.result() for call in aborts) >= len(aborts) // 4
    for reply, tokens in zip(replies, prompts, strict=True):
        check(reply, tokens)


def test_a_request_that_a_pause_retracts_fails(fleet, check, prompt):
    decode, endless = fleet["decode"], {"max_new_tokens": 2000}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(fleet.hand_over, PREFILLS[0], "decode", prompt(16), sampling=endless)
        until(lambda: tokens_held(decode) > 32)
        assert decode.call("/pause_generation", {"mode": "retract"})[0] == 200
        assert decode.call("/continue_generation", {})[0] == 200
        with pytest.raises(Refused, match="prefilled again"):
            call.result()


@pytest.mark.parametrize("stream", [False, True])
def test_kvferrys_proxy_gives_a_single_servers_text(fleet, check, prompt, stream):
    def text_from(name, **body):
        status, text = fleet[name].call("/v1/completions", body)
        assert status == 200, text
        parts = re.findall(r"^data: ({.*)$", text, re.M) if stream else [text]
        return "".join(json.loads(part)["choices"][0]["text"] for part in parts)

    before = sent_bytes(fleet, PREFILLS[0])
    body = {"prompt": prompt(600), "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    ours, theirs = (text_from(name, **body, stream=stream) for name in ("proxy", "alone"))
    assert len(ours.split()) == 8
    assert ours == theirs
    until(lambda: sent_bytes(fleet, PREFILLS[0]) > before, 5)


def test_other_weights_are_refused(fleet, check, prompt):
    with pytest.raises(Refused, match=r"model differs.*weights="):
        fleet.hand_over(PREFILLS[0], "stranger", prompt(70))
    assert_all_is_freed(fleet["stranger"])


def test_an_update_of_the_weights_is_refused(fleet):
    _, text = fleet["stranger"].call("/update_weights_from_disk", {"model_path": "other"})
    assert "which weights an update brings" in text


def test_a_reservation_times_out(fleet, prompt):
    with pytest.raises(Refused, match=f"timed out after {TIMEOUT_S} s.*same bootstrap_room"):
        generate(fleet["stranger"], prompt(70), **fleet.room_at(PREFILLS[0]))
    assert_all_is_freed(fleet["stranger"])


def test_a_dead_prefill_server_frees_the_decode_servers_pages(fleet, prompt):
    decode = fleet["decode"]
    with asking(decode, body_of(prompt(70), **fleet.room_at(PREFILLS[0]))) as client:
        until(lambda: tokens_held(decode) > 70)
        fleet[PREFILLS[0]].kill()
        assert "the coordinator is gone" in answer_to(client)
    assert_all_is_freed(decode)


def test_a_dead_decode_server_frees_the_prefill_servers_pages(fleet, prompt):
    prefill, decode = fleet[PREFILLS[1]], fleet["decode"]
    bodies = [body_of(prompt(LONG), **fleet.room_at(PREFILLS[1])) for _ in range(4)]
    with contextlib.ExitStack() as stack:
        for body in bodies:
            stack.enter_context(asking(decode, body))
        until(lambda: tokens_held(decode) >= 4 * LONG)
        before = prefill.log().count("Prefill batch")
        clients = [stack.enter_context(asking(prefill, body)) for body in bodies]
        until(lambda: prefill.log().count("Prefill batch") > before)
        decode.kill()
        assert any("lost" in answer for answer in [answer_to(client, 60) for client in clients])
    assert_all_is_freed(prefill)
