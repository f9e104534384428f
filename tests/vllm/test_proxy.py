"""What the example's proxy does without a real server."""

import http.server
import json
import socket
import threading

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


class Echo(http.server.BaseHTTPRequestHandler):
    """Stands for both servers. The prefill server offers; the decode server repeats the request."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.startswith("/prefill"):
            body = {"kv_transfer_params": "offer"}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def test_only_a_request_with_one_prompt_is_prefilled_and_no_client_names_an_offer(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as echo:
        threading.Thread(target=echo.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{echo.server_port}"
        arguments = [PROXY, "--prefill", f"{url}/prefill", "--decode", f"{url}/decode"]
        try:
            with Server(tmp_path / "proxy.log", arguments) as proxy:
                proxy.wait_until_up(60)

                def params(**body):
                    return proxy.complete(kv_transfer_params="mine", **body)["kv_transfer_params"]

                for one in ("a b", ["a b"], [1, 2], [[1, 2]]):
                    assert params(prompt=one) == "offer"
                for several in (["a", "b"], [[1], [2]]):
                    assert params(prompt=several) is None
                assert params(prompt="a", prompt_embeds="YQ==") is None
        finally:
            echo.shutdown()
