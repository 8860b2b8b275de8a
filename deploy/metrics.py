"""The scheduler's figures in Prometheus' format, under vLLM's names."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from eyrie.cluster.scheduler import Scheduler


class SchedulerCollector(Collector):
    def __init__(self, scheduler: Scheduler, replica: str) -> None:
        self._scheduler, self._replica = scheduler, replica

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        total, pages, images = scheduler.counters, scheduler.pages, scheduler.images
        counters = [
            ("prompt_tokens", total.prompt_tokens, "Tokens in prompts"),
            ("generation_tokens", total.generation_tokens, "Tokens generated"),
            ("decode_steps", total.decode_steps, "Steps of requests after their first token"),
            ("spec_decode_num_drafts", total.drafts, "Such steps that verified drafts"),
            ("spec_decode_num_draft_tokens", total.draft_tokens, "Draft tokens verified"),
            ("spec_decode_num_accepted_tokens", total.accepted_tokens, "Draft tokens accepted"),
            ("prefix_cache_queries", total.prefix_cache_queries, "Prompt tokens looked up"),
            ("prefix_cache_hits", total.prefix_cache_hits, "Prompt tokens found"),
            ("encoder_cache_hits", total.encoder_cache_hits, "Images that needed no encoding"),
            ("encoder_cache_misses", total.encoder_cache_misses, "Images queued for encoding"),
            ("num_preemptions", total.preemptions, "Requests sent back to wait for KV pages"),
        ]
        gauges = [
            ("num_requests_running", len(scheduler.running), "Requests that hold KV pages"),
            ("num_requests_waiting", len(scheduler.waiting), "Requests in the queue"),
            ("kv_cache_usage_perc", pages.num_held / pages.num_pages, "KV pages held, 0 to 1"),
            ("encoder_cache_bytes", images.num_bytes, "Bytes of image embeddings"),
            ("encoder_cache_pins", images.num_pins, "Cached images that requests hold"),
        ]
        for kind, figures in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            for name, value, meaning in figures:
                family = kind(f"eyrie:{name}", meaning, labels=["replica"])
                family.add_metric([self._replica], value)
                yield family
