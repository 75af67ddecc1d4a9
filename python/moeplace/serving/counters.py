"""The cache's counters, from the file that the engine's process keeps them in."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


def continued(text: str, earlier: str) -> str:
    """A cache's metrics, with the counts of the `earlier` cache that it took over from added."""
    values = _samples(text)
    for name, value in _samples(earlier).items():
        if name.endswith("_total"):
            values[name] += value
    hits, loads = values["moeplace_hits_total"], values["moeplace_loads_total"]
    values["moeplace_hit_rate"] = hits / max(hits + loads, 1)
    lines = ((line, line.partition(" ")[0]) for line in text.splitlines())
    return "".join(
        f"{line}\n" if name == "#" else f"{name} {values[name]}\n" for line, name in lines
    )


def _samples(text: str) -> dict[str, float]:
    pairs = (line.split() for line in text.splitlines() if not line.startswith("#"))
    return {name: json.loads(value) for name, value in pairs}


class Counters(Collector):
    def __init__(self, path: Path) -> None:
        self._path = path

    def collect(self) -> list[Metric]:
        """There are none while no expert is cached."""
        text = self._path.read_text() if self._path.exists() else ""
        return list(text_string_to_metric_families(text))

    def values(self) -> dict[str, float]:
        """By the names of `ExpertCacheStats`."""
        return {m.name.removeprefix("moeplace_"): m.samples[0].value for m in self.collect()}

    @contextmanager
    def served(self, address: str, port: int) -> Iterator[None]:
        """Within `with`, Prometheus can scrape them."""
        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(port, address, registry)
        except OSError as error:
            raise OSError(f"--metrics-port {port}: {error.strerror}") from error
        with server:
            try:
                yield
            finally:
                server.shutdown()
