"""The command line."""

import argparse
import logging
import sys
import urllib.parse


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="kvferry proxy",
        description="An OpenAI-compatible front for vLLM's and SGLang's prefill and decode.",
    )
    for role in ("prefill", "decode"):
        parser.add_argument(
            f"--{role}", nargs="+", action="extend", type=_url, required=True, metavar="URL"
        )
        parser.add_argument(
            f"--{role}-engine",
            choices=("vllm", "sglang"),
            default="vllm",
            help="default: %(default)s",
        )
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    parser.add_argument(
        "--max-body-bytes",
        type=_positive,
        default=64 << 20,
        metavar="N",
        help="refuse a longer request (default: %(default)s)",
    )
    parser.add_argument(
        "--in-turn",
        action="store_true",
        help="call the decode server only when prefill has ended, as NixlConnector needs",
    )
    options = parser.parse_args(arguments)
    if options.in_turn and "sglang" in (options.prefill_engine, options.decode_engine):
        parser.error("--in-turn needs vLLM on both sides")

    try:
        from kvferry.proxy._app import serve
    except ModuleNotFoundError as error:
        sys.exit(f"kvferry proxy: needs {error.name}: pip install 'kvferry[proxy]'")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    try:
        serve(**vars(options))
    except (OSError, OverflowError) as error:
        sys.exit(f"kvferry proxy: cannot listen on {options.host}:{options.port}: {error}")


def _url(text: str) -> str:
    parts = urllib.parse.urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form http://HOST:PORT")
    return text.rstrip("/")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)
