"""The cache's counters, from the file that the engine's process keeps them in."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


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
