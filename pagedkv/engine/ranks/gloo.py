"""gloo groups of our own, which leave the host program's default group alone."""

import contextlib
import datetime

import torch
import torch.distributed as dist

from pagedkv.engine.ranks.place import Place

LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT = datetime.timedelta(minutes=2)
# For torch's own limits. An engine may idle or load for any time, and rank 0 times its steps.
NEVER = datetime.timedelta(days=3650)
_UNUSED_TAG = 1


def connect(store: dist.Store, place: Place) -> dist.ProcessGroupGloo:
    gloo = dist.ProcessGroupGloo
    if not place.is_one_machine:  # torch then heeds GLOO_SOCKET_IFNAME
        return gloo(store, place.rank, place.size, CONNECT_TIMEOUT)
    options = gloo._Options()  # type: ignore[attr-defined]
    options._devices = [gloo.create_device(hostname=LOOPBACK)]
    options._timeout = CONNECT_TIMEOUT
    return gloo(store, place.rank, place.size, options)


def sever(group: dist.ProcessGroupGloo) -> None:
    """Fail all that waits on `group`, here and on the other ranks.

    gloo has no abort, but it closes every connection once a wait has timed out.
    """
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            nothing = torch.empty(1, device="cpu")
            work = group.recv([nothing], peer, _UNUSED_TAG)  # type: ignore[attr-defined]
            work.wait(datetime.timedelta(milliseconds=1))
