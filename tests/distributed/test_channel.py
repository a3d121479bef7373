"""The ZeroMQ channel between nodes, on loopback."""

import socket
from contextlib import closing
from time import monotonic
from urllib.parse import urlsplit

import zmq

from ferrule.distributed.channel import ChildChannel, Endpoints, ParentChannel
from tests.distributed.echo_child import Text
from tests.support.servers import TIMEOUT, read_to_end

ANY_PORTS = Endpoints("tcp://127.0.0.1:*", "tcp://127.0.0.1:*")


def test_a_stray_http_request_is_not_taken_for_a_report():
    with closing(ParentChannel(Text)) as parent:
        port = urlsplit(parent.bind(ANY_PORTS).reports).port
        with socket.create_connection(("127.0.0.1", port), 5) as stray:
            stray.sendall(b"GET /metrics HTTP/1.1\r\nUser-Agent: " + b"x" * 600 + b"\r\n\r\n")
            assert parent.receive(0.1) is None
            read_to_end(stray)


def test_a_broken_connection_stays_broken():
    # A new connection would hide that messages were lost with the old one.
    with closing(ParentChannel(Text, linger=1)) as first:
        endpoints = first.bind(ANY_PORTS)
        child = ChildChannel(Text, endpoints, TIMEOUT)
    with closing(child), closing(ParentChannel(Text)) as second:
        assert child.disconnected.poll(1000 * TIMEOUT)
        second.bind(endpoints)
        deadline = monotonic() + 0.4
        while monotonic() < deadline:
            child.send(Text("late"))
            assert second.receive(0.05) is None


def test_a_program_may_destroy_the_default_context():
    with closing(ParentChannel(Text)) as parent:
        zmq.Context.instance().destroy()
        parent.post(Text("alive"))
        assert parent.receive(5) == Text("alive")
