"""TRL's own clients and trainer against the hub."""

import asyncio
import math
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support import tiny
from tests.support.hubs import HELLO, PROBE, running_hub


@pytest.fixture(scope="module")
def server(base, tmp_path_factory):
    with running_hub(base, tmp_path_factory.mktemp("rollouts"), logprobs_mode="processed_logprobs") as hub:
        yield hub


@pytest.fixture
def client(server, monkeypatch):
    from trl.generation import vllm_client

    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)  # it needs vLLM for NCCL alone
    return vllm_client.VLLMClient(base_url=server.url)


@pytest.fixture(scope="module")
def only_real_tokens(base):
    """The tiny head has spare rows, as real ones do, and those are never sampled."""
    size = len(AutoTokenizer.from_pretrained(base))
    return lambda _, logits: logits - 1e4 * (torch.arange(logits.shape[-1]) >= size)


@torch.no_grad()
def distributions(model, prompt, completion, *warpers):
    logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    for warper in warpers:
        logits = warper(None, logits)
    return logits.log_softmax(1)


def chosen(table, ids):
    return pytest.approx(table[range(len(ids)), ids].tolist(), abs=2e-3)


def test_the_trainers_client_gets_log_probabilities_as_sampled(client, base, only_real_tokens):
    model, prompts = tiny.reference(base), [PROBE, PROBE[:4]]
    warpers = only_real_tokens, TemperatureLogitsWarper(0.7), TopKLogitsWarper(20), TopPLogitsWarper(0.9)
    sampling = {"n": 2, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "max_tokens": 6}
    sampling["generation_kwargs"] = {"seed": 1}
    for result in (client.generate(prompts, **sampling), client.chat([HELLO, HELLO[:1] * 2], **sampling)):
        assert len(result["completion_ids"]) == 4
        for index, ids in enumerate(result["completion_ids"]):
            table = distributions(model, result["prompt_ids"][index // 2], ids, *warpers)
            assert [first for (first,) in result["logprobs"][index]] == chosen(table, ids)
            assert [first for (first,) in result["logprob_token_ids"][index]] == ids
    forced = client.chat([HELLO], structured_outputs_regex="a")  # the end token has its entry too
    assert forced["logprobs"][0][0] == [0] and len(forced["logprobs"][0]) == len(forced["completion_ids"][0]) == 2


def test_a_request_chooses_its_own_mode_and_a_greedy_token_was_certain(server, base):
    def logprobs(**fields):
        body = {"prompt": PROBE, "max_tokens": 3, "temperature": 0, "logprobs": 0, "return_token_ids": True}
        choice = server.ok("POST", "/v1/completions", **body | fields)["choices"][0]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    ids, raw = logprobs(logprobs_mode="raw_logprobs")
    assert raw == chosen(distributions(tiny.reference(base), PROBE, ids), ids)
    assert logprobs() == (ids, [0, 0, 0])


def test_the_trainers_client_scores_sequences_with_the_models_own_distribution(client, server, base):
    table = distributions(tiny.reference(base), PROBE[:1], PROBE[1:])
    result = client.get_sequence_logprobs([PROBE, PROBE[:6]], [1, 3], top_logprobs=3, temperature=0.5)
    assert result["logprob_token_ids"] == [table.topk(3).indices.tolist(), table[2:5].topk(3).indices.tolist()]
    assert [value for (value,) in result["actual_logprobs"][0]] == chosen(table, PROBE[1:])
    choice = server.ok("POST", "/v1/completions", prompt=PROBE, max_tokens=1, prompt_logprobs=0)["choices"][0]
    ranks = [{str(token): int((row > row[token]).sum()) + 1} for row, token in zip(table, PROBE[1:], strict=True)]
    assert choice["prompt_logprobs"][0] is None and choice["logprobs"] is None
    assert [{token: one["rank"] for token, one in place.items()} for place in choice["prompt_logprobs"][1:]] == ranks


def test_the_async_trainer_syncs_adapters_and_rolls_out_from_them(server, base, adapters, only_real_tokens):
    import aiohttp
    from accelerate import PartialState
    from peft import PeftModel
    from transformers import AutoModelForCausalLM
    from trl.experimental.async_grpo.async_grpo_trainer import select_adapter_sync
    from trl.experimental.async_grpo.async_rollout_worker import _AsyncRolloutLoop
    from trl.experimental.async_grpo.vllm_client import VLLMClient

    PartialState()
    client = VLLMClient(server.url)
    client.wait_for_server_ready()
    assert client.get_dtype() == "torch.float32" and client.get_max_model_len() > len(PROBE)
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapters[0])
    assert select_adapter_sync(client.get_server_info(), policy, SimpleNamespace(max_staleness=4))

    async def roll_out(version):
        worker = object.__new__(_AsyncRolloutLoop)
        vars(worker).update(lora_name="trl-policy", _model_version_value=SimpleNamespace(value=version))
        vars(worker).update(max_tokens=5, temperature=0.5, top_p=1.0, top_k=0, min_p=None, repetition_penalty=1.0)
        vars(worker).update(vllm_server_url=server.url, request_timeout=60)
        async with aiohttp.ClientSession() as worker.session:
            return await worker._generate_one_turn(PROBE)

    for version, path in enumerate(adapters[:2], 1):
        client.pause()
        client.load_lora_adapter(f"trl-policy-v{version}", str(path))
        client.resume()
        ids, logprobs = asyncio.run(roll_out(version))
        table = distributions(tiny.reference(base, path), PROBE, ids, only_real_tokens, TemperatureLogitsWarper(0.5))
        assert logprobs == chosen(table, ids)
    client.unload_lora_adapter("trl-policy-v1")
    assert server.post("/v1/completions", json={"model": "trl-policy-v1", "prompt": "a"}).is_client_error
    with pytest.raises(Exception, match="The base never changes"):
        client.init_weight_transfer_engine({})


def test_grpo_samples_from_the_policy_of_each_step_and_pushes_its_checkpoints(local, base, tmp_path, only_real_tokens):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig

    from adapter_hub.training import PushCheckpoints, Rollouts
    from examples.loop import CpuTrainer

    gaps = []

    class Checked(CpuTrainer):
        def _compute_loss(self, model, inputs):
            ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1)
            mask = torch.cat([inputs["prompt_mask"], written := inputs["completion_mask"]], 1)
            own = self._get_per_token_logps_and_entropies(model, ids, mask, written.shape[1])[0]
            gaps.append(((own - inputs["sampling_per_token_logps"]) * written).abs().max().item())
            assert len({tuple(row) for row in inputs["completion_ids"].tolist()}) > 2
            return super()._compute_loss(model, inputs)

    config = GRPOConfig(
        str(tmp_path),
        max_steps=4,
        learning_rate=0.02,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=5,
        temperature=0.8,
        save_steps=2,
        report_to="none",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
    )
    trainer = Checked(
        base,
        lambda completion_ids, **_: [math.log1p(sum(ids)) for ids in completion_ids],
        config,
        Dataset.from_list([{"prompt": HELLO}] * 8),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=4, target_modules="all-linear"),
        rollout_func=Rollouts(local, "policy", sleep=True),
        callbacks=[PushCheckpoints(local, "saved")],
    )
    trainer.model.lm_head.register_forward_hook(lambda _, __, logits: only_real_tokens(None, logits))
    try:
        trainer.train()
        assert local.asleep
    finally:
        local.wake()
    assert len(gaps) == 4 and max(gaps) < 2e-3
    policy, saved = local.show("policy"), local.show("saved")
    assert [version.step for version in policy.versions] == [2, 3] and policy.report.probe.max_logit_shift > 0.1
    assert policy.report.trained_precision == "unquantized"
    assert [version.step for version in saved.versions] == [2, 4] and saved.current is None
