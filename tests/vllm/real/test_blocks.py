"""Every block comes back, however a request ends."""

import concurrent.futures

from checks import (
    AT_ONCE_S,
    OFFER_TIMEOUT_S,
    are_free,
    check_hand_overs,
    continuations,
    in_parallel,
    offer,
)


def test_an_offer_holds_its_blocks_until_it_is_taken(site, prompt):
    asked = prompt(100)
    params = offer(site, asked)
    assert not are_free(site["prefill"], within_s=0.5)
    site["decode"].complete(prompt=asked, kv_transfer_params=params)
    assert are_free(site["prefill"])


def test_a_request_that_decode_turns_down_frees_the_prefill_blocks(site, prompt):
    assert site["proxy to decode"].ask(prompt=prompt(100), max_tokens=100_000)[0] == 400
    assert are_free(site["prefill"])


def test_clients_that_hang_up_on_the_proxy_free_their_blocks_at_once(site, early, draw, prompt):
    def hang_up(case):
        early.hang_up(case[1] ** 4 * 0.2, prompt=case[0], max_tokens=4000, stream=True)

    in_parallel(hang_up, [(prompt(draw.randrange(20, 1500)), draw.random()) for _ in range(32)], 4)
    assert are_free(site["prefill"], site["decode"])


def test_clients_that_hang_up_leak_no_block_and_disturb_nobody(site, draw, prompt):
    proxy, decode = site["proxy to decode"], site["decode"]

    def on_the_proxy(case):
        return proxy.hang_up(case[1] ** 4 * 0.5, prompt=case[0], max_tokens=4000)

    def around_the_load(case):
        params = offer(site, case[0])
        return decode.hang_up(
            case[1] * 0.05, prompt=case[0], max_tokens=4000, kv_transfer_params=params
        )

    def cases():
        return [(prompt(draw.randrange(200, 3000)), draw.random()) for _ in range(48)]

    bystanders = [prompt(draw.randrange(20, 2500)) for _ in range(24)]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        aborts = [pool.submit(in_parallel, f, cases(), 4) for f in (on_the_proxy, around_the_load)]
        results = continuations(proxy, bystanders, at_once=2)
    assert all(all(abort.result()) for abort in aborts)
    assert results == continuations(site["alone"], bystanders, at_once=16)
    # An offer whose request never reached the decode server has to expire.
    assert are_free(site["prefill"], decode, within_s=OFFER_TIMEOUT_S + AT_ONCE_S)
    assert check_hand_overs(site, bystanders, at_once=16) == 0
