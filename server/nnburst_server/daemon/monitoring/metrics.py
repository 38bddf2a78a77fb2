"""Prometheus metrics. Workers count as they go, and are asked only when somebody scrapes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from nnburst_shared.contract import wire

from ...statistics.counters import Counters
from ...statistics.latencies import BUCKETS, start_of
from ..driver import Driver
from .activity import activities
from .rows import rows

_LABELS = "model", "device"
_Labels = tuple[str, str]
_BATCH_BUCKETS = [1 << power for power in range(9)]
_LATENCY_BUCKETS = range(16, BUCKETS, 4)
"""From 2 µs on, each bound is twice the one before."""
_COUNTERS = {
    "executions": "Successful executions",
    "errors": "Calls that failed in the worker",
    "queue_seconds": "Time from the posting of calls to their start",
    "compute_seconds": "Time from the start of calls to their replies",
    "restarts": "Workers lost",
    "sleeps": "Moves of a model's GPU memory to the host",
    "wakes": "Moves back",
}
_GAUGES = {
    "model_ready": "Loaded copies that are ready",
    "model_version": "The version of a name",
    "model_asleep": "Loaded copies whose GPU memory lies on the host",
    "gpu_memory_bytes": "What a model has on GPUs",
    "bursts": "Open bursts",
    "shared_memory_bytes": "Pools that bursts keep mapped",
    "streams": "Clients' models that hold state",
    "state_bytes": "The state that they hold",
}
_OF_RUNNING_CALLS: list[tuple[str, str, Callable[[list[float]], float]]] = [
    ("running_calls", "Calls and streams that are under way", len),
    ("running_seconds", "The age of the oldest of them", max),
]


def registry_of(driver: Driver) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_DriverCollector(driver))
    return registry


class _DriverCollector(Collector):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def collect(self) -> Iterator[Metric]:
        totals, batches, counted = self._add_up()
        for kind, descriptions in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for name, description in descriptions.items():
                family = kind(f"nnburst_{name}", description, labels=_LABELS)
                for labels, figures in totals.items():
                    family.add_metric(labels, figures[name])
                yield family
        sizes = HistogramMetricFamily(
            "nnburst_batch_size", "Requests that ran together", labels=_LABELS
        )
        for labels, counts in batches.items():
            buckets = [
                (str(most), sum(n for size, n in counts.items() if size <= most))
                for most in _BATCH_BUCKETS
            ]
            requests = sum(size * n for size, n in counts.items())
            sizes.add_metric(labels, [*buckets, ("+Inf", counts.total())], requests)
        yield sizes
        for phase in "queue", "compute":
            yield _latency_histogram(phase, counted)
        yield GaugeMetricFamily("nnburst_clients", "Open sessions", len(self._driver.sessions))
        yield from self._activity()

    def _activity(self) -> Iterator[Metric]:
        with self._driver.models.changed:
            shown = rows(self._driver)
        waiting: Counter[_Labels] = Counter()
        ages: dict[tuple[str, ...], list[float]] = defaultdict(list)
        for row, activity in zip(shown, activities(shown), strict=True):
            labels = wire.encode_text(row.name), wire.encode_text(row.model.device)
            waiting[labels] += activity.waiting
            for method, seconds in activity.running:
                ages[*labels, method].append(seconds)
        family = GaugeMetricFamily("nnburst_waiting_calls", "Calls that wait", labels=_LABELS)
        for labels, count in waiting.items():
            family.add_metric(labels, count)
        yield family
        for name, description, summarise in _OF_RUNNING_CALLS:
            family = GaugeMetricFamily(f"nnburst_{name}", description, labels=[*_LABELS, "method"])
            for with_method, found in ages.items():
                family.add_metric(with_method, summarise(found))
            yield family

    def _add_up(
        self,
    ) -> tuple[
        dict[_Labels, dict[str, float]], dict[_Labels, Counter[int]], dict[_Labels, Counters]
    ]:
        """Models with one name and device, but other options or content, count as one."""
        totals: dict[_Labels, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        batches: dict[_Labels, Counter[int]] = defaultdict(Counter)
        counted: dict[_Labels, Counters] = defaultdict(Counters)
        self._driver.workers.refresh_reports()
        on_gpus = self._driver.models.gpu_budget.survey()
        with self._driver.models.changed:
            for name, model, counters, restarts, version, is_passing in rows(self._driver):
                if is_passing:  # Its name's row has its counts.
                    continue
                labels = wire.encode_text(name), wire.encode_text(model.device)
                counted[labels] += counters
                totals[labels]["model_version"] = max(version, totals[labels]["model_version"])
                figures = {
                    "executions": counters.executions,
                    "errors": counters.errors,
                    "queue_seconds": counters.queue_seconds,
                    "compute_seconds": counters.compute_seconds,
                    "restarts": restarts,
                    "model_ready": model.shown_state == "ready",
                    "model_asleep": counters.is_asleep,
                    "gpu_memory_bytes": on_gpus.model_bytes(model),
                    "sleeps": counters.sleeps,
                    "wakes": counters.wakes,
                    "bursts": model.bursts,
                    "streams": counters.states,
                    "state_bytes": counters.state_bytes,
                    "shared_memory_bytes": model.shared_memory_bytes,
                }
                for figure, value in figures.items():
                    totals[labels][figure] += value
                # A model that does not batch runs each request by itself.
                batches[labels].update(counters.batch_sizes or {1: counters.executions})
        return totals, batches, counted


def _latency_histogram(phase: str, counted: dict[_Labels, Counters]) -> Metric:
    family = HistogramMetricFamily(
        f"nnburst_{phase}_latency_seconds", _COUNTERS[f"{phase}_seconds"], labels=_LABELS
    )
    for labels, counters in counted.items():
        counts = getattr(counters, f"{phase}_latencies")
        buckets = [(f"{start_of(end):.9g}", sum(counts[:end])) for end in _LATENCY_BUCKETS]
        seconds = getattr(counters, f"{phase}_seconds")
        family.add_metric(labels, [*buckets, ("+Inf", sum(counts))], seconds)
    return family
