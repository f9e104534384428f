"""The `kvferry` command: runs the proxy, or becomes the native program that the package carries."""

import os
import signal
import sys


def main() -> None:
    if sys.argv[1:2] == ["proxy"]:
        from kvferry.proxy import _command

        return _command.main(sys.argv[2:])

    program = os.path.join(os.path.dirname(__file__), "bin", "kvferry")
    # Python ignores these, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, [program, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"kvferry: cannot run {program}: {error.strerror}")


if __name__ == "__main__":
    main()
