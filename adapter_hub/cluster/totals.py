"""A base's figures, summed over its replicas."""

from adapter_hub.core.jobs import COUNTERS, EngineStats


class Totals:
    """Counters keep a dead replica's part, since Prometheus reads any fall as a restart from zero."""

    def __init__(self) -> None:
        self.stats = EngineStats(engines=0)
        self._last_seen: dict[str, EngineStats] = {}  # the silent too, which may yet report again

    def update(self, live: dict[str, EngineStats]) -> None:
        self._last_seen |= live
        sums = {
            name: sum(getattr(stats, name) for stats in (self._last_seen if name in COUNTERS else live).values())
            for name in EngineStats.__struct_fields__
            if name != "resident"
        }
        resident = sorted({digest for stats in live.values() for digest in stats.resident})
        self.stats = EngineStats(**sums, resident=resident)
