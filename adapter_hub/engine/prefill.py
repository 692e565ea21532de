"""How the prompts that are being read share a step."""

from collections import Counter
from collections.abc import Hashable

from adapter_hub.engine.kv_cache import KVCacheManager
from adapter_hub.engine.sequence import RequestKey, Sequence


def share_prefill(ready: list[Sequence], budget: int, cache: KVCacheManager) -> dict[Sequence, int]:
    """How many of `budget` tokens each prompt gets.

    The oldest is sure of a quarter. The rest goes to the requests with the least left to read, so
    neither kind starves. Once a prompt ends in this step, a request that needs more steps anyway
    gets no more, which would only delay that first token.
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

    counts = {prompts[0]: _cut(prompts[0], max(1, budget // 4), cache)}
    left, is_awaited = budget - counts[prompts[0]], False
    for sequence in sorted(prompts, key=lambda other: (unread[other.request], other.pending)):
        is_long = unread[sequence.request] > budget
        if not left or (is_long and is_awaited):
            break
        have = counts.get(sequence, 0)
        counts[sequence] = max(have, _cut(sequence, have + left, cache))
        left -= counts[sequence] - have
        is_awaited |= not is_long and not sequence.job.background
    return counts


def _leaders(ready: list[Sequence], cache: KVCacheManager) -> list[Sequence]:
    """Of sequences about to compute the same thing, one does, and the others find it cached."""
    leaders: dict[Hashable, Sequence] = {}
    prompts = [sequence for sequence in ready if sequence.pending > 1]
    for sequence in sorted(prompts, key=lambda other: other.job.background):
        leaders.setdefault(cache.next_work(sequence), sequence)
    return list(leaders.values())


def _cut(sequence: Sequence, most: int, cache: KVCacheManager) -> int:
    if most >= sequence.pending:
        return sequence.pending
    return aligned if (aligned := cache.aligned(sequence, most)) > 0 else most
