"""Stands for a vLLM server behind the proxy: a test says how each call is answered."""

import contextlib
import http.server
import json
import queue
import select
import threading

WAIT_S = 20


class Call:
    """Stays open until the test ends it."""

    def __init__(self, handler, body):
        self.body, self.headers = body, handler.headers
        self.params = body["kv_transfer_params"]
        self.ended = threading.Event()
        self._handler = handler

    def answer(self, body, status=200):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self._begin(status, "application/json", "Content-Length", len(data))
        self._handler.wfile.write(data)
        self.ended.set()

    def accept(self):
        self._begin(200, "text/event-stream", "Transfer-Encoding", "chunked")
        return self

    def send(self, *events):
        self.send_text("".join(f"data: {json.dumps(event)}\n\n" for event in events))
        return self

    def send_text(self, text):
        self._handler.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def finish(self):
        self.send_text("data: [DONE]\n\n")
        self.send_text("")
        self.ended.set()

    def die(self):
        self.ended.set()

    def is_hung_up_on(self):
        return bool(select.select([self._handler.connection], [], [], WAIT_S)[0])

    def _begin(self, status, content_type, *header):
        self._handler.send_response(status)
        for name, value in (("Content-Type", content_type), ("Connection", "close"), header):
            self._handler.send_header(name, value)
        self._handler.end_headers()


class ScriptedServer(contextlib.AbstractContextManager):
    def __init__(self):
        self.takes_first_token = True
        self.standing = set()
        self.release_status = 400
        self.calls, self.releases, self.questions = (queue.Queue() for _ in range(3))
        owner = self

        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_GET(self):
                Call(self, {"kv_transfer_params": None}).answer({"path": self.path})

            def do_POST(self):
                call = Call(self, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                if (call.params or {}).get("describe"):
                    params = {"takes_first_token": owner.takes_first_token}
                    if call.params.get("remote_request_id") in owner.standing:
                        params["standing"] = True
                    call.answer({"kv_transfer_params": params})
                    owner.questions.put(call)
                elif call.body.get("use_beam_search"):
                    call.answer({}, owner.release_status)
                    owner.releases.put(call.params)
                else:
                    owner.calls.put(call)
                    call.ended.wait(WAIT_S)
                    self.close_connection = True

            def log_message(self, *arguments):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def next_call(self):
        return self.calls.get(timeout=WAIT_S)
