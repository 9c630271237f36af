"""Prometheus metrics, read from the gateway's state at each scrape.

Labels come from the settings and from fixed lists alone, so no client can create a series. A value that is
not known has no sample.
"""

from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

#: The name after `kvgate_`, the field of a backend's state, and the help.
_BY_BACKEND = [
    ("backend_healthy", "healthy", "1 while the backend takes requests"),
    ("backend_draining", "draining", "1 while it is out of service on purpose"),
    ("max_sequences", "max_sequences", "Sequences that it can run at once"),
    ("in_flight_sequences", "in_flight_sequences", "Sequences that it is working on"),
    ("kv_budget_tokens", "kv_budget_tokens", "KV tokens that requests may hold"),
    ("kv_lease_tokens", "kv_lease_tokens", "This gateway's present share of them, with --state-url"),
    ("in_flight_tokens", "in_flight_tokens", "KV tokens held: prompts, output so far and output reserves"),
    ("in_flight_requests", "in_flight_requests", "Requests that the backend is working on"),
    ("cached_tokens", "cached_tokens", "Tokens believed cached and held by no request"),
    ("prompt_tokens_total", "prompt_tokens", "Prompt tokens sent, by estimate"),
    ("matched_tokens_total", "matched_tokens", "Prompt tokens sent that were predicted to be cached"),
    ("prefill_tokens_per_second", "prefill_tokens_per_second", "The learned speed of prefill"),
    ("decode_step_seconds", "decode_step_seconds", "The learned time of a decode step at the present load"),
    ("engine_kv_usage_ratio", "engine_kv_usage", "The share of its KV cache in use, by the engine's count"),
    ("engine_waiting_requests", "engine_waiting_requests", "Requests waiting inside the engine"),
    ("engine_preemptions_total", "engine_preemptions", "Requests that the engine preempted or retracted"),
    ("engine_prompt_tokens_total", "engine_prompt_tokens", "Prompt tokens, by the engine's count"),
    ("engine_cached_tokens_total", "engine_cached_tokens", "Prompt tokens that the engine found cached"),
    ("engine_metrics_age_seconds", "engine_metrics_age", "Time since the engine last reported its load"),
]

#: The name, the field of the state, its labels from the outside in, and the help.
_OTHERS: list[tuple[str, str, list[str], str]] = [
    ("open_requests", "open_requests", [], "Requests being read, queued or answered"),
    ("queued_requests", "queued_requests", [], "Requests waiting for room"),
    ("queued_bytes", "queued_bytes", [], "Their bodies together"),
    ("requests_total", "attempts", ["backend", "outcome"], "Attempts on a backend, by how they ended"),
    ("tenant_requests_total", "tenants", ["tenant", "result"], "Requests of the tenants that have keys"),
    ("refusals_total", "refusals", ["reason"], "The gateway's own errors, by their code"),
    ("retries_total", "retries", [], "Further attempts after a request's first"),
    ("retries_denied_total", "retries_denied", [], "Retries for which the fleet's budget had run out"),
    ("would_queue_total", "would_queue", [], "Under --admission observe, requests that would have waited"),
    ("would_refuse_total", "would_refuse", [], "And those that would have been refused"),
    ("estimate_error_ratio", "estimate_error", ["model"], "Recent mean relative error of token estimates"),
    ("replica_demand", "replica_demand", ["model"], "The backends that the present traffic would fill"),
    ("access_log_dropped_total", "log_lines_dropped", [], "Lines lost because the log's reader fell behind"),
    ("discovery_up", "discovery_up", ["source"], "1 while a source of replicas answers"),
    ("state_store_up", "state_store_up", [], "1 while budgets are leased through --state-url"),
    ("gateways", "gateways", [], "The gateways that share the budgets, when the store last said"),
    ("reload_failed", "last_reload_failed", [], "1 if the last reload was refused"),
]

_HISTOGRAMS = [
    ("ttft_seconds", "ttft", "backend", "From a streamed request's arrival to its first token"),
    ("token_gap_seconds", "token_gap", "backend", "Each finished stream's mean time between tokens"),
    ("request_seconds", "duration", "backend", "From a request's arrival to the end of its reply"),
    ("queue_wait_seconds", "queue_wait", "priority", "The wait for room of requests that were admitted"),
]


class StateCollector(Collector):
    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def collect(self) -> Iterator[Metric]:
        state = self._state
        for name, field, text in _BY_BACKEND:
            yield _family(name, text, ["backend"], {b["name"]: b.get(field) for b in state["backends"]})
        for name, field, labels, text in _OTHERS:
            yield _family(name, text, labels, state.get(field))
        for name, field, label, text in _HISTOGRAMS:
            family = HistogramMetricFamily(f"kvgate_{name}", text, labels=[label])
            for key, times in state[field].items():
                buckets = [(str(float(bound)), count) for bound, count in times["buckets"]]
                family.add_metric([key], [*buckets, ("+Inf", times["count"])], times["sum"])
            yield family


def _family(name: str, text: str, labels: list[str], nested: Any) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"kvgate_{name}", text, labels=labels)
    samples: list[tuple[list[str], Any]] = [([], nested)]
    for _ in labels:
        samples = [([*keys, key], inner) for keys, outer in samples for key, inner in outer.items()]
    for keys, value in samples:
        if value is not None:
            family.add_metric(keys, value)
    return family
