"""On PYTHONPATH, it stops a process from reaching anything but the loopback address, and notes each try."""

import os
import socket
import sys
from pathlib import Path

_OWN = (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::")


def _watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname") and arguments[0] != socket.gethostname():
        host = arguments[0]
    else:
        return
    if host not in _OWN:
        with Path(os.environ["OUTSIDE_LOG"]).open("a") as log:
            print(event, host, sys.argv[0], file=log)
        raise OSError(f"{host} is not on this machine")


sys.addaudithook(_watch)
