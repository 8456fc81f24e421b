"""A local Ray cluster that uses only loopback and a folder of its own.

Ray takes seconds to import, so only the tests that need it do that.
"""

import os
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Ray reads some of these when it is imported.
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On Linux too, 0 means 127.0.0.1. Otherwise Ray finds its address by a socket to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill workers for other programs' memory
    # A loaded machine is no fault.
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_health_check_failure_threshold": "100",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "600",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "600",
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "30",
    "RAY_SERVE_QUEUE_LENGTH_CACHE_TIMEOUT_S": "0.01",  # so that routing cannot rely on it
}


@pytest.fixture(scope="package")
def cluster():
    ray = pytest.importorskip("ray")
    from ray._private import ray_constants

    assert not ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before this file"
    # Not pytest's folder, whose name is too long for a socket's.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        # Without this file Ray asks three clouds' metadata addresses where it runs, even with
        # the dashboard and the usage statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        patch.setenv("HOME", folder)
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv(
            ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR, "tests.replicas.loopback.keep"
        )
        patch.delenv("TRITON_INTERPRET", raising=False)
        patch.setattr(sys, "excepthook", sys.excepthook)  # Ray sets its own
        context = ray.init(
            address="local",
            num_cpus=1,
            num_gpus=0,
            resources={"TPU": 0},  # of a TPU, Ray would ask Google's metadata address
            object_store_memory=2**28,
            include_dashboard=False,
            _temp_dir=folder,
        )
        try:
            assert context.address_info["node_ip_address"] == "127.0.0.1"
            yield context.address_info["gcs_address"]
        finally:
            ray.shutdown()
