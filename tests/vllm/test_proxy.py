"""What the example's proxy does without a server that works."""

import socket

from servers import PROXY, Server


def test_a_bad_body_and_a_dead_server_get_errors_that_say_so(tmp_path):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{dead.getsockname()[1]}"
        with Server(tmp_path / "proxy.log", [PROXY, "--prefill", url, "--decode", url]) as proxy:
            proxy.wait_until_up(60)
            status, text = proxy.call("/v1/completions", ["prompt"])
            assert (status, "JSON object" in text) == (400, True)
            status, text = proxy.call("/v1/completions", {"prompt": "a"})
            assert (status, "did not answer" in text) == (502, True)
