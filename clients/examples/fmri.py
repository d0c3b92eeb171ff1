"""Acquire an fMRI or diffusion run on a virtual scanner, with a field of view that follows the head.

Start `fetaltrack serve --pull tcp://127.0.0.1:5558` first. Each volume is its own navigator.
"""

import socket
from argparse import ArgumentParser

import numpy as np

from fetaltrack.proto import POSES_ADDRESS, VOLUMES_ADDRESS, Sender, Subscriber
from fetaltrack.proto.addresses import parse_tcp_address
from fetaltrack.proto.pull import pull
from fetaltrack.tools.simulation.series import SimulatedSeries
from fetaltrack.tools.simulation.virtual_scanner.epi import EpiScanner

parser = ArgumentParser(description=__doc__)
parser.add_argument("--volumes", default=VOLUMES_ADDRESS)
parser.add_argument("--poses", default=POSES_ADDRESS)
parser.add_argument("--pull", default="tcp://127.0.0.1:5558")
parser.add_argument("--count", type=int, default=20, help="the number of volumes")
parser.add_argument("--b-values", type=float, nargs="+", default=[0], help="a repeating cycle, such as 1000 1000 0")
parser.add_argument("--timeout-ms", type=int, default=2000, help="the time to wait for each prescription")
options = parser.parse_args()

scanner = EpiScanner(SimulatedSeries(frames=options.count, seed=7))
now_from_reference = np.eye(4)

with (
    Subscriber(options.poses) as subscriber,
    Sender(options.volumes) as sender,
    socket.create_connection(parse_tcp_address(options.pull)) as connection,
):
    subscriber.receive(60)  # The first status confirms the subscription, so that no pose is lost.
    for index in range(options.count):
        # The sequence: acquire a volume, and apply its prescription to the next one.
        b_value = options.b_values[index % len(options.b_values)]
        sender.send(scanner.acquire_volume(index, now_from_reference, b_value))
        reply = pull(connection, "", index, options.timeout_ms, axes="lps")
        if reply["valid"]:  # Otherwise, leave the field of view where it is.
            now_from_reference = reply["lps"]["now_from_reference"]  # This is absolute, so do not accumulate it.

        # The operator's display: show how much usable data there is.
        pose = next(pose for pose in subscriber if pose.index == index)
        displacement_mm = pose.framewise_displacement_mm
        motion = "not measured" if displacement_mm is None else f"{displacement_mm:.1f} mm"
        state = "valid" if reply["valid"] else f"held ({reply['cause'].decode()})"
        print(f"volume {index}: {state}, framewise displacement {motion}, {pose.usable_minutes:.2f} usable minutes")
