"""Watch the processes of an engine's ranks."""

import contextlib
import sys
import time

import psutil

PATIENCE = 240  # seconds, for a loaded machine

# torchrun's store would listen on every interface. It takes this one, which is made first.
_TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore(
    "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
)
addresses = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
run.main(addresses + sys.argv[1:])
"""


def torchrun(num_ranks, *arguments):
    return ["-c", _TORCHRUN, f"--nproc-per-node={num_ranks}", *arguments]


@contextlib.contextmanager
def python(*arguments, **options):
    """Whatever still runs of it at the end is killed."""
    process = psutil.Popen([sys.executable, *map(str, arguments)], text=True, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in process.children(recursive=True):
                each.kill()
            process.kill()
        process.communicate()


def line_with(word, stream):
    seen = []
    for line in stream:
        if word in line:
            return line
        seen.append(line)
    raise AssertionError("".join(seen))


def followers(llm):
    engine = getattr(llm, "llm_engine", None) or llm._engine
    return [psutil.Process(each.pid) for each in engine._ranks._others.processes.values()]


def listening(processes):
    sockets = (each for process in processes for each in process.net_connections())
    return {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN}


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def wait_until_gone(processes):
    """An orphan stays a zombie where nothing reaps it, as in some containers."""

    def is_gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, processes)))
