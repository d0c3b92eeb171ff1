"""TCP keepalive, which detects a peer that disappeared without closing its connection, as after a power failure.

ZeroMQ's own heartbeat option is not used, because it can abort the process.
"""

import zmq

_IDLE_TIME_S = 2
_PROBE_INTERVAL_S = 1
_PROBE_COUNT = 3


def enable_tcp_keepalive(socket: zmq.Socket) -> None:
    """Enable TCP keepalive on `socket`: after 2 s of idle time, 3 probes are sent 1 s apart.

    If all probes fail, a connecting socket reconnects, and a bound socket frees the peer's queue.
    """
    socket.tcp_keepalive = 1
    socket.tcp_keepalive_idle = _IDLE_TIME_S
    socket.tcp_keepalive_intvl = _PROBE_INTERVAL_S
    socket.tcp_keepalive_cnt = _PROBE_COUNT
