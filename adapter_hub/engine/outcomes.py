"""What a step's outcome means for one sequence."""

from adapter_hub.core.jobs import FinishReason, PackedAlternatives, Progress, Token
from adapter_hub.core.steps import Chunk, Outcome
from adapter_hub.engine.batch import Batch
from adapter_hub.engine.sequence import Sequence
from adapter_hub.errors import NonFiniteLogits

_MANY_ALTERNATIVES = 256
_NOT_FINITE = (
    "The model's logits were not finite. "
    "Check the adapter for diverged weights, or restart the hub with --dtype float32."
)


def advance(batch: Batch, chunk: Chunk, outcome: Outcome, step_began: float) -> None:
    sequence, stats = batch.sequences[chunk.key], batch.stats
    if not outcome.finite:
        return batch.fail(sequence, NonFiniteLogits(_NOT_FINITE), "computing this request")
    if not sequence.reached:
        sequence.queued = step_began - sequence.arrived
        stats.prompt_tokens += len(sequence.job.prompt)
    if chunk.start > sequence.reached:
        sequence.cached += chunk.start - sequence.reached
        stats.cached_tokens += chunk.start - sequence.reached
    tokens, finish = _accept(sequence, chunk, outcome.tokens)
    sequence.extend([token.id for token in tokens])
    sequence.computed = chunk.end + max(0, len(tokens) - 1)
    sequence.reached = max(sequence.reached, sequence.computed)
    sequence.scored += len(outcome.scores)
    stats.generated_tokens += len(tokens)
    if chunk.draft:
        sequence.drafter.record(len(tokens) - 1)
        stats.drafted_tokens += len(chunk.draft)
        stats.accepted_tokens += len(tokens) - 1
    batch.cache.publish(sequence, since=chunk.start)
    if sequence.constraint and tokens and not finish:
        try:
            sequence.constraint.advance(tokens[0].id)
        except Exception as error:
            return batch.fail(sequence, error, "applying the grammar")
    if (sequence.job.top_logprobs or 0) > _MANY_ALTERNATIVES:
        for token in (*tokens, *outcome.scores):
            token.top = PackedAlternatives(token.top) if token.top else ()
    progress = Progress(tokens, outcome.scores, sequence.cached, sequence.queued, finish)
    if finish:
        batch.end(sequence, progress)
    elif tokens or outcome.scores:
        sequence.lone_failures = 0
        sequence.sink(progress)


def _accept(sequence: Sequence, chunk: Chunk, sampled: list[Token]) -> tuple[list[Token], FinishReason | None]:
    """Each token is the model's own choice, and counts while the guesses before it were right."""
    job = sequence.job
    if not job.max_tokens:
        return [], "length" if chunk.end == len(job.prompt) else None
    for count, token in enumerate(sampled, 1):
        if token.id in job.end_ids:
            return sampled[:count], "stop"
        if sequence.generated + count >= job.max_tokens:
            return sampled[:count], "length"
        if chunk.draft[count - 1 : count] != [token.id]:
            return sampled[:count], None
    return [], None
