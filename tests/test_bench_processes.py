"""Real processes: however the work is split or interrupted, it saves the same."""

import os
import random
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pandas as pd
import psutil
import pytest
from helpers import COLOURS, files_in, write_colours

SUITE = """
attacks = ["dim", "lpa", "admix"]
surrogates = ["nets.py:textured"]
targets = ["nets.py:first", "nets.py:second"]
defenses = ["none", "resize-pad:votes=2"]
eps = "10/255"
images_per_unit = 4
settings.lpa.n = 4
settings.admix = {steps = 3, scales = 2}
"""
# Its gradient differs from pixel to pixel, so that every random draw shows in the saved files.
TEXTURED = """
class Textured(Colours):
    def forward(self, images):
        return super().forward(images + 0.02 * (images * 200).sin())

def textured():
    return Textured()
"""


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    write_colours(folder / "data")
    (folder / "nets.py").write_text(COLOURS + TEXTURED)
    (folder / "suite.toml").write_text(SUITE)
    finish(start(folder, "unbroken"))
    return folder


def start(place, out, *options):
    command = [sys.executable, "-m", "lpaa", "bench", "suite.toml", "--data", "data", "--out", out]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen(
        [*command, *options], cwd=place, env=environment, text=True,
        stdout=subprocess.DEVNULL, stderr=subprocess.PIPE,
    )  # fmt: skip


def finish(process):
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 0, errors
    assert "Traceback" not in errors


def wait_for(process, folder, pattern, count):
    while len(list(folder.glob(pattern))) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def assert_same(place, out):
    for pattern in ("runs/*/*/*.png", "runs/*/labels.csv", "outcomes.csv"):
        assert files_in(place / out, pattern) == files_in(place / "unbroken", pattern) != {}
    for name in ("results.csv", "means.csv"):
        found, expected = (pd.read_csv(place / each / name) for each in (out, "unbroken"))
        assert found.drop(columns="seconds_per_image").equals(
            expected.drop(columns="seconds_per_image")
        )
    assert "Partial" not in (place / out / "report.html").read_text()


def test_killed_at_random_points_and_resumed(place):
    generator = random.Random(0)
    for pattern, least in (("runs/*/images/*", 1), ("scores/*/*.json", 5), ("runs/*/images/*", 40)):
        process = start(place, "killed")
        wait_for(process, place / "killed", pattern, least + generator.randrange(4))
        process.kill()
        process.communicate()
    assert not (place / "killed/results.csv").exists()

    finish(start(place, "killed"))

    assert_same(place, "killed")


def test_two_shards_at_once(place):
    for process in [start(place, "shards", "--shard", f"{number}/2") for number in (1, 2)]:
        finish(process)

    assert_same(place, "shards")


def test_two_dask_workers_of_which_one_is_killed(place):
    process = start(place, "dask", "--devices", "cpu,cpu")
    wait_for(process, place / "dask", "runs/*/chunks/*.json", 2)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    sockets = [
        each for member in family for each in member.net_connections() if each.status == "LISTEN"
    ]
    workers = [member for member in family[1:] if member.net_connections()]
    max(workers, key=lambda worker: worker.cpu_times().user).kill()

    finish(process)

    assert len(workers) == 2
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert_same(place, "dask")


def test_a_broken_connection_leaves_a_clusters_others_alone():
    from lpaa.bench.grid.tls import Security

    security = Security.temporary()
    server = security.get_listen_args("scheduler")["ssl_context"]
    client = security.get_connection_args("worker")["ssl_context"]

    def connected():
        near, far = socket.socketpair()
        with ThreadPoolExecutor(1) as pool:
            worker = pool.submit(client.wrap_socket, far)
            return server.wrap_socket(near, server_side=True), worker.result()

    (healthy, its_worker), (broken, lost_worker) = connected(), connected()
    with healthy, its_worker, broken:
        healthy.setblocking(False)
        lost_worker.close()
        with suppress(OSError):
            broken.recv(1)
        with suppress(OSError):
            broken.send(b"x")

        with pytest.raises(ssl.SSLWantReadError):
            healthy.recv_into(bytearray(1))


def test_joining_a_cluster(place):
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(
        n_workers=1, threads_per_worker=2, env={"CUDA_VISIBLE_DEVICES": ""}, **options
    ) as cluster:
        finish(start(place, "joined", "--scheduler", cluster.scheduler_address))

    assert_same(place, "joined")
