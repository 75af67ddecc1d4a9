"""Serve a model at an OpenAI endpoint, in less memory than it needs."""

import argparse
import json
import shlex
import signal
import warnings
from contextlib import ExitStack

from moeplace.cli.serving import add_engine_flags, ending_on, options
from moeplace.serving import addresses, api_key


def configure(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="by default %(default)s")
    add("--port", type=int, default=8000, metavar="N", help="by default %(default)s; 0 finds one")
    add("--api-key", metavar="KEY", help=f"that clients must send; better set {api_key.VARIABLE}")
    add("--name", metavar="NAME", help="of the model, for clients; by default MODEL")
    add("--metrics-port", type=int, metavar="N", help="serve the cache's counters to Prometheus")
    add("--gateway", metavar="URL", help="of an SMG gateway, to register with while serving")
    add(
        "--worker-url", metavar="URL", help="where the gateway reaches this server, if not directly"
    )


def run(arguments: argparse.Namespace) -> None:
    from moeplace.serving.counters import Counters
    from moeplace.serving.gateway import Gateway
    from moeplace.serving.server import running

    key, address = api_key.chosen(arguments.api_key), addresses.numeric(arguments.host)
    port, metrics_port = addresses.claim_port(address, arguments.port, "--port"), None
    if arguments.metrics_port is not None:
        metrics_port = addresses.claim_port(address, arguments.metrics_port, "--metrics-port")
        if metrics_port == port:
            raise ValueError(f"--port and --metrics-port are both {port}")
    wanted = options(arguments, arguments.name, address, port, key)
    if arguments.worker_url is not None and arguments.gateway is None:
        raise ValueError("--worker-url applies only with --gateway")
    gateway = None if arguments.gateway is None else Gateway(arguments.gateway)
    worker_url = gateway and _worker_url(arguments.worker_url, address, port, gateway.own_address)
    if key is None and not addresses.is_loopback(address):
        warnings.warn(
            f"WARNING: there is no API key, so anyone who can reach {arguments.host} can use this "
            f"server: set {api_key.VARIABLE}",
            stacklevel=1,
        )

    with ending_on(signal.SIGINT, signal.SIGTERM, signal.SIGHUP), ExitStack() as stack:
        server = stack.enter_context(running(wanted))
        url = addresses.url(server.address, port)
        lines = [f"Serving {server.name} with {server.title} at {url}/v1"]
        if metrics_port is not None:
            stack.enter_context(Counters(server.counters).served(address, metrics_port))
            lines.append(f"Metrics are at {addresses.url(server.address, metrics_port)}/metrics")
        if gateway and worker_url:
            stack.enter_context(gateway.registered(worker_url, server.name, server.check))
            lines.append(f"Registered with the gateway {gateway.url} as {worker_url}")
        print(*lines, "", _curl(url, server.name, key is not None), sep="\n", flush=True)
        while True:
            server.check(patience=0.5)


def _worker_url(given: str | None, address: str, port: int, seen_as: str) -> str:
    """`seen_as` is the address from which this machine reaches the gateway."""
    if given is not None:
        addresses.check_url(given, "--worker-url")
        return given.rstrip("/")
    if addresses.is_loopback(address) and not addresses.is_loopback(seen_as):
        raise ValueError(f"the gateway cannot reach {address}: serve with --host {seen_as}")
    return addresses.url(seen_as if addresses.is_wildcard(address) else address, port)


def _curl(url: str, name: str, has_key: bool) -> str:
    body = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 64}
    words = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json"]
    line = shlex.join([*words, "-d", json.dumps(body)])
    return f'{line} -H "Authorization: Bearer ${api_key.VARIABLE}"' if has_key else line
