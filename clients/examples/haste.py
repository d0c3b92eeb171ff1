"""Acquire a complete HASTE stack of a moving head with prospective motion correction, on a virtual scanner.

Start `fetaltrack serve --pull tcp://127.0.0.1:5558` first. Usage: python haste.py [VOLUMES_ADDRESS PULL_ADDRESS]
"""

import socket
import sys

import numpy as np

from fetaltrack.proto import VOLUMES_ADDRESS, Sender
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.pull import STACK_STATES, acknowledge_slice, next_slice
from fetaltrack.proto.transforms import make_affine
from fetaltrack.tools.simulation.series import SimulatedSeries
from fetaltrack.tools.simulation.virtual_scanner.haste import HasteScanner

volumes_address, pull_address = sys.argv[1:] or (VOLUMES_ADDRESS, "tcp://127.0.0.1:5558")
scanner = HasteScanner(SimulatedSeries(frames=60, seed=7))
navigator_shift_mm = np.zeros(3)

with Sender(volumes_address) as sender, socket.create_connection(parse_tcp_address(pull_address)) as connection:
    for index in range(scanner.max_navigator_count):
        navigator = scanner.acquire_navigator(index, navigator_shift_mm)
        sender.send(navigator)
        reply = next_slice(connection, navigator.series, index, timeout_ms=2500, axes="lps", acknowledge=True)
        state = STACK_STATES[reply["stack_state"]]
        if state in ("complete", "spent"):  # All slices are accepted, or the reacquisition limit is reached.
            break
        if reply["valid"]:  # Otherwise, acquire no slice and continue with the next navigator.
            geometry = reply["lps"]
            slice_axes = np.column_stack([geometry["read"], geometry["phase"], geometry["slice"]])
            scanner.acquire_slice(make_affine(slice_axes, reply["next_centre_lps_mm"]))
            acknowledge_slice(connection, reply["slice_id"])
            navigator_shift_mm = geometry["navigator_shift_mm"]  # It replaces the previous shift; do not add them.

print(f"{state}: {reply['accepted_slices']} of {reply['slice_count']} slices, from {len(scanner.slices)} acquired")
