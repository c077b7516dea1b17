import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import sparsetir as st
from sparsetir.torch.distributed import SpMM, partition


def test_two_processes(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [Path(__file__).with_name("two_processes.py"), tmp_path / "outcome"]
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    done = subprocess.run(command, env=loopback, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "outcome").read_text() == "passed"


def test_a_partition_shares_the_work():
    hub = scipy.sparse.csr_array(np.vstack([np.ones((1, 8)), np.eye(8)[:4]]))
    assert partition(hub, 2) == [slice(0, 1), slice(1, 5)]
    assert partition(scipy.sparse.csr_array((0, 0)), 2) == [slice(0, 0)] * 2


def test_planning_needs_a_process_group():
    with pytest.raises(st.InputError, match="init_process_group"):
        SpMM(scipy.sparse.eye(3), 2)
