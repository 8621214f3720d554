"""Run a Ray cluster of several nodes on this machine, on loopback, until Ctrl-C: python cluster/local.py --nodes 3"""

import argparse
import os
import signal
import sys
import tempfile
from contextlib import suppress

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # bind to loopback, on Linux too
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]  # jobs run `python`

from ray.cluster_utils import Cluster

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--nodes", type=int, default=2, help="including the head")
parser.add_argument("--cpus", type=int, default=1, help="for each node")
parser.add_argument("--gpus", type=int, default=0, help="logical ones, for each node")
parser.add_argument("--dashboard-port", type=int, default=8265)
arguments = parser.parse_args()
resources = {"num_cpus": arguments.cpus, "num_gpus": arguments.gpus}

# A node whose start-up fails is never added to `cluster`, so only its own exit hook can end its processes.
cluster = Cluster(shutdown_at_exit=True)  # creates ~/.ray/auth_token unless a token exists
root_directory = tempfile.TemporaryDirectory(prefix="zp-", dir="/tmp", ignore_cleanup_errors=True)  # short, for sockets
# Ray records the address there, so that jobs join this cluster and not another one on the machine.
os.environ["RAY_TMPDIR"] = root_directory.name
try:
    with suppress(KeyboardInterrupt):
        cluster.add_node(**resources, include_dashboard=True, dashboard_port=arguments.dashboard_port)
        for _ in range(arguments.nodes - 1):
            cluster.add_node(**resources)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # replaces Ray's handler, which exits with status 1
        print(f"zephon-prep submit --address http://{cluster.webui_url} -- build SOURCE --out DIR")
        print(f"zephon-prep build SOURCE --out DIR --ray-address {cluster.address}", flush=True)
        signal.pause()
finally:
    cluster.shutdown()
