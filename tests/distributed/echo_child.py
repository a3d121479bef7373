"""A child process that echoes each message, and then hangs if the message says so."""

import ctypes
import sys

from ferrule.distributed.child import connect_to_parent
from ferrule.distributed.codec import Message


class Text(Message):
    """The only message, in both directions."""

    text: str


def hang_holding_the_gil():
    ctypes.PyDLL(None).sleep(3600)


if __name__ == "__main__":
    sys.platform = sys.argv[1]
    parent = connect_to_parent(Text)
    while True:
        parent.send(message := parent.receive())
        if message.text == "hang":
            hang_holding_the_gil()
