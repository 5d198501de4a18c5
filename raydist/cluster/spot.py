"""Implements `raydist watch-spot`, which drains a Ray node when its spot machine gets notice."""

import datetime
import http.client
import json
import time
import urllib.error
import urllib.request

from raydist.errors import ClusterError
from raydist.runtime import ray_compat
from raydist.util.log import logger

POLL_SECS = 1.0
_URLS = {"aws": "http://169.254.169.254", "gcp": "http://metadata.google.internal"}
# What Google's notices read, and the least time that each leaves. A machine with a GPU can't be
# moved to another host, so maintenance ends it too.
_GCP_NOTICES = {
    "preempted": ("TRUE", 30),
    "maintenance-event": ("TERMINATE_ON_HOST_MAINTENANCE", 60),
}


def watch(cloud: str, address: str, url: str | None) -> None:
    """Polls the cloud's metadata server for a notice, and returns once this node is draining."""
    read = _aws_deadline if cloud == "aws" else _gcp_deadline
    url = url or _URLS[cloud]
    last_error = ""
    node_id = ray_compat.own_node(address)
    logger.info("watching %s for a notice to this machine", url)
    while True:
        try:
            if deadline := read(url):
                break
        except (OSError, http.client.HTTPException, ValueError, KeyError) as error:
            if str(error) != last_error:
                logger.warning("%s gave no answer, and is asked again: %s", url, error)
            last_error = str(error)
        time.sleep(POLL_SECS)
    if not ray_compat.drain(address, node_id, deadline):
        raise ClusterError(f"Ray refused to drain the node {node_id}.")
    logger.info("this machine ends in %.0f s, and its node is draining", deadline - time.time())


def _aws_deadline(url: str) -> float | None:
    """Returns when AWS will end this machine, in seconds since 1970, or `None` with no notice."""
    token = _ask(f"{url}/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"}, "PUT")
    try:
        notice = _ask(
            f"{url}/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token}
        )
    except urllib.error.HTTPError as error:
        if error.code == 404:
            return None
        raise
    return datetime.datetime.fromisoformat(json.loads(notice)["time"]).timestamp()


def _gcp_deadline(url: str) -> float | None:
    """Returns when Google ends this machine, in seconds since 1970, or `None` with no notice."""
    for name, (notice, secs) in _GCP_NOTICES.items():
        answer = _ask(f"{url}/computeMetadata/v1/instance/{name}", {"Metadata-Flavor": "Google"})
        if answer.strip() == notice:
            return time.time() + secs
    return None


def _ask(url: str, headers: dict[str, str], method: str = "GET") -> str:
    # A proxy would answer for its own machine.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(
        urllib.request.Request(url, headers=headers, method=method), timeout=2
    ) as reply:
        return str(reply.read().decode())
