import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from adapter_hub.core.jobs import Job, Sampling
from adapter_hub.core.steps import Chunk
from adapter_hub.model.sampling.readout import LOGIT_ROWS, read_out, wanted_rows
from adapter_hub.model.sampling.sampler import draw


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
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_would_sample(sampling):
    logits = wanted = torch.randn(1, 600, generator=torch.Generator().manual_seed(0)) * 2
    warpers = [TemperatureLogitsWarper(sampling.temperature), TopKLogitsWarper(sampling.top_k or 600)]
    for warper in [*warpers, TopPLogitsWarper(sampling.top_p), MinPLogitsWarper(sampling.min_p)]:
        wanted = warper(None, wanted)
    wanted, count = wanted.softmax(-1)[0], 8000
    seen = draw(logits.repeat(count, 1), [sampling] * count, list(range(count))).bincount(minlength=600) / count
    assert seen[wanted == 0].sum() == 0
    assert (seen.cumsum(0) - wanted.cumsum(0)).abs().max() < 0.02


def choose(logits, history, prompt_length, **sampling):
    job = Job(history[:prompt_length], 9, sampling=Sampling(**sampling), top_logprobs=0)
    chunk = Chunk(0, job, history, len(history) - 1, len(history), [])
    return read_out([chunk], wanted_rows([chunk])[0], lambda _: torch.tensor([logits]))[0]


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

    assert len(read_out([chunk], rows, logits_of)[0].scores) == 999
    assert max(heights) == LOGIT_ROWS
