import random
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from adapter_hub.core.jobs import Job, Sampling
from adapter_hub.core.steps import Chunk
from adapter_hub.model.sampling.draws import draw, settings_of
from adapter_hub.model.sampling.rows import wanted_rows
from adapter_hub.model.sampling.sampler import LOGIT_ROWS, Sampler


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(1.0),
        Sampling(0.5, top_p=0.8),
        Sampling(3.0, top_p=0.9),  # keeps more tokens than a CPU ranks at first
        Sampling(1.0, top_k=5),
        Sampling(1.5, top_k=20, top_p=0.7),
        Sampling(1.0, min_p=0.2),
        Sampling(1.0, top_p=0.0),
        Sampling(3.0, top_k=40, top_p=0.7, min_p=0.05, temperature_last=True),
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_would_sample(sampling):
    logits = wanted = torch.randn(1, 600, generator=torch.Generator().manual_seed(0)) * 2
    warpers = [
        TopKLogitsWarper(sampling.top_k or 600),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
    ]
    warpers.insert(3 if sampling.temperature_last else 0, TemperatureLogitsWarper(sampling.temperature))
    for warper in warpers:
        wanted = warper(None, wanted)
    wanted, count = wanted.softmax(-1)[0], 8000
    settings = settings_of([sampling] * count, range(count), 600)
    seen = draw(logits.repeat(count, 1), settings).bincount(minlength=600) / count
    assert seen[wanted == 0].sum() == 0
    assert (seen.cumsum(0) - wanted.cumsum(0)).abs().max() < 0.02


def choose(logits, history, prompt_length, **sampling):
    job = Job(history[:prompt_length], 9, sampling=Sampling(**sampling), top_logprobs=0)
    chunk = Chunk(0, job, history, len(history) - 1, len(history), [])
    return Sampler().outcomes([chunk], wanted_rows([chunk])[0], lambda _: torch.tensor([logits]))[0]


def test_penalties_count_the_reply_and_repetition_counts_the_prompt_too():
    logits, history = [3.0, 2.9, 2.5, 2.2], [0, 1, 1, 2]
    assert choose(logits, history, 1, presence_penalty=2).tokens[0].id == 0
    assert choose(logits, history, 1, frequency_penalty=0.5, logit_bias={0: -9}).tokens[0].id == 3
    assert choose(logits, history, 1, presence_penalty=0.5, logit_bias={0: -9}).tokens[0].id == 1
    penalized = choose(logits, history, 1, repetition_penalty=2).tokens[0]
    assert (penalized.id, penalized.logprob) == (3, pytest.approx(torch.tensor(logits).log_softmax(0)[3].item()))


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_are_reported(bad, temperature):
    assert not choose([1.0, bad], [0], 1, temperature=temperature, top_p=0.5).finite


def test_scoring_a_long_prompt_never_holds_all_its_logits():
    chunk, heights = Chunk(0, Job([1] * 1000, 0), [1] * 1000, 0, 1000, [], score_from=1), []
    rows = wanted_rows([chunk])[0]

    def logits_of(part):
        heights.append(len(rows[part]))
        return torch.zeros(heights[-1], 4)

    assert len(Sampler().outcomes([chunk], rows, logits_of)[0].scores) == 999
    assert max(heights) == LOGIT_ROWS


def test_penalties_kept_between_steps_equal_a_count_from_the_start():
    """With guesses, some of them new tokens, and with rows of other settings in the same step."""
    chance, sampler = random.Random(0), Sampler()
    samplings = [Sampling(repetition_penalty=1.5, frequency_penalty=0.3), Sampling(), Sampling(presence_penalty=-0.8)]
    jobs = [Job(chance.choices(range(30), k=5), 99, sampling=sampling) for sampling in samplings]
    histories = [list(job.prompt) for job in jobs]
    for step in range(40):
        chunks = [
            Chunk(key, job, history, len(history) - 1, len(history), [], chance.choices(range(30), k=step % 4))
            for key, (job, history) in enumerate(zip(jobs, histories, strict=True))
        ]
        rows = wanted_rows(chunks)[0]
        logits = torch.randn(len(rows), 30, generator=torch.Generator().manual_seed(step))
        wanted = logits.clone()
        for own, row in zip(wanted, rows, strict=True):
            sampling, text = row.chunk.job.sampling, (row.chunk.history + row.chunk.draft)[: row.position + 1]
            for token in set(text):
                own[token] *= sampling.repetition_penalty ** (1 if own[token] < 0 else -1)
            for token, count in Counter(text[5:]).items():
                own[token] -= sampling.presence_penalty + sampling.frequency_penalty * count
        outcomes = sampler.outcomes(chunks, rows, logits.__getitem__)
        torch.testing.assert_close(logits, wanted)
        for history, outcome in zip(histories, outcomes, strict=True):
            history.append(outcome.tokens[0].id)


def test_an_end_waits_for_min_tokens_unless_a_grammar_allows_nothing_else():
    def chosen(written, allowed=None):
        job, history = Job([2], 9, end_ids=frozenset({0}), min_tokens=2), [2] * (1 + written)
        chunk = Chunk(0, job, history, written, written + 1, [], allowed=allowed)
        return (
            Sampler().outcomes([chunk], wanted_rows([chunk])[0], lambda _: torch.tensor([[9.0, 1, 0]]))[0].tokens[0].id
        )

    assert [chosen(0), chosen(1), chosen(2), chosen(0, b"\x01"), chosen(0, b"\x05")] == [1, 1, 0, 0, 2]
