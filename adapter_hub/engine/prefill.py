"""How the prompts that are being read share a step."""

from collections import Counter
from collections.abc import Collection, Hashable

from adapter_hub.engine.kv_cache import KVCacheManager
from adapter_hub.engine.sequence import RequestKey, Sequence


def share_prefill(ready: list[Sequence], budget: int, cache: KVCacheManager) -> dict[Sequence, int]:
    """How many of `budget` tokens each prompt gets.

    The oldest is sure of a quarter. The rest goes to the requests with the least left to read, so
    neither kind starves.
    """
    prompts = _leaders(ready, cache)
    if prompts and any(not sequence.job.background for sequence in ready):
        interactive = [sequence for sequence in prompts if not sequence.job.background]
        prompts, budget = (interactive, budget) if interactive else (prompts, max(1, budget // 8))
    if not prompts:
        return {}
    unread: Counter[RequestKey] = Counter()
    for sequence in prompts:
        unread[sequence.request] += sequence.pending
    if new := [unread[s.request] for s in prompts if not s.reached and not s.job.background]:
        budget = _shortened(budget, min(new), unread.values())

    counts = {prompts[0]: cache.cut(prompts[0], max(1, budget // 4))}
    left = budget - counts[prompts[0]]
    for sequence in sorted(prompts, key=lambda other: (unread[other.request], other.pending)):
        if not left:
            break
        have = counts.get(sequence, 0)
        counts[sequence] = max(have, cache.cut(sequence, have + left))
        left -= counts[sequence] - have
    return counts


def _shortened(budget: int, shortest_new: int, unread: Collection[int]) -> int:
    """A step that reads short newcomers' prompts stays short, since their first tokens wait for it."""
    short = sum(count for count in unread if count <= 2 * shortest_new)
    return min(budget, max(budget // 4, 2 * short))


def _leaders(ready: list[Sequence], cache: KVCacheManager) -> list[Sequence]:
    """Of sequences about to compute the same thing, one does, and the others find it cached."""
    leaders: dict[Hashable, Sequence] = {}
    prompts = [sequence for sequence in ready if sequence.pending > 1]
    for sequence in sorted(prompts, key=lambda other: other.job.background):
        leaders.setdefault(cache.next_work(sequence), sequence)
    return list(leaders.values())
