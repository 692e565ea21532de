"""The generic runner batches other architectures, and each equals PEFT."""

import json
import shutil
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from adapter_hub.core.jobs import Job
from adapter_hub.errors import StartupError
from adapter_hub.settings import MIB
from tests.model.variants import VARIANTS, errors_of_every_variant, job_for, largest_error, prompt_of
from tests.support import tiny
from tests.support.engines import needs_kernel, real_engine, run_all, run_together

pytestmark = pytest.mark.slow

STATEFUL = ["qwen3_5", "qwen3_5_moe", "lfm2", "granite_hybrid", "nemotron_h"]
ATTENTION_ONLY = ["windowed", "gemma2", "gemma3", "gemma4", "gpt_oss", "qwen3_moe", "phi3", "granite", "gpt2", "bitnet"]
KERNELS = ["torch", pytest.param("auto", marks=needs_kernel("auto"))]


def reference(base, folder, quant="none"):
    model = tiny.reference(base, folder, quant)
    model.config._attn_implementation = "eager"  # the default leaves out Gemma 2's soft cap
    return model


def adapters_of(base, folder):
    """On every linear module, by its whole path: PEFT would take some short names to mean the experts."""
    model = tiny.reference(base)
    linear = ("Linear", "Conv1D", "AutoBitLinear")
    paths = [path for path, module in model.named_modules() if type(module).__name__ in linear and path != "lm_head"]
    if model.config.model_type == "nemotron_h":  # PEFT refuses these
        paths = [path for path in paths if not path.endswith("out_proj")]
    options = {"target_modules": "|".join(paths), "strength": 0.05}
    return [
        tiny.make_adapter(base, folder / "a", 1, **options),
        tiny.make_adapter(base, folder / "b", 2, r=9, **options),
    ]


@pytest.mark.parametrize("architecture", [*ATTENTION_ONLY, "gemma3n", *STATEFUL])
@mock.patch("transformers.integrations.bitnet.ActQuant.apply", torch.clone)  # see the next test
@torch.compiler.set_stance("force_eager")  # BitNet's layers would each be compiled
def test_a_mixed_batch_equals_peft_past_the_window_and_again_from_the_cache(bases, tmp_path, caplog, architecture):
    base = bases(architecture)
    folders = [*adapters_of(base, tmp_path), None]
    models = [reference(base, folder) for folder in folders]
    jobs = [job_for(folders[index % 3], prompt_of(length, length)) for index, length in enumerate([40, 1, 17, 16, 70])]
    again = [Job(job.prompt, 4, job.adapter, top_logprobs=0) for job in jobs]
    with real_engine(base, step_tokens=32) as engine:
        assert engine.info.runner.startswith("generic") and "FAILED" not in caplog.text
        results = run_together(engine, jobs)
        assert engine.stats().step_sequences > 2 * engine.stats().steps
        repeats = run_all(engine, again)
    assert [repeat.ends[0].cached for repeat in repeats] == [32, 0, 16, 0, 64]
    for index, (job, result, repeat) in enumerate(zip(jobs, results, repeats, strict=True)):
        assert largest_error(models[index % 3], job, result) < 1e-3
        assert repeat.logprobs == pytest.approx([token.logprob for token in result.tokens[:4]], abs=1e-3)
    assert largest_error(models[1], jobs[0], results[0]) > 0.1, "a wrong adapter would be seen"


@torch.compiler.set_stance("force_eager")
def test_bitnet_is_near_peft_although_rounding_its_activations_to_8_bits_magnifies_the_last_place(bases, tmp_path):
    base = bases("bitnet")
    folder, other = adapters_of(base, tmp_path)
    with real_engine(base) as engine:
        (result,) = run_all(engine, [job := job_for(folder, prompt_of(70))])
    right, wrong = (largest_error(reference(base, one), job, result) for one in (folder, other))
    assert right < 0.1 and wrong > 0.2


@pytest.mark.parametrize("cpu_kernel", KERNELS)
@pytest.mark.parametrize(("architecture", "quant"), [("qwen2", "nf4"), ("llama", "none")])
def test_every_variant_in_one_batch_equals_peft(bases, variants, architecture, quant, cpu_kernel):
    with real_engine(bases(architecture), quant=quant, runner="generic", cpu_kernel=cpu_kernel) as engine:
        assert ("kernel" in engine.info.runner) == (cpu_kernel == "auto")
        errors = errors_of_every_variant(engine, bases(architecture), variants(architecture, VARIANTS))
    assert {name: error for name, error in errors.items() if not error < 1e-3} == {}


@pytest.mark.parametrize("cpu_kernel", KERNELS)
def test_a_preempted_hybrid_goes_on_as_it_would_have(bases, tmp_path, cpu_kernel):
    base = bases("qwen3_5")
    folders = adapters_of(base, tmp_path)
    jobs = [job_for(folders[index % 2], prompt_of(10, index), 50) for index in range(4)]
    options = {"quant": "nf4", "cpu_kernel": cpu_kernel, "max_seq": 64, "max_batch": 4, "kv_memory": 62_000}
    with real_engine(base, **options) as engine:
        results = run_all(engine, jobs)
    assert engine.stats().preemptions > 0
    models = [reference(base, folder, "nf4") for folder in folders]
    assert all(largest_error(models[index % 2], jobs[index], results[index]) < 1e-3 for index in range(4))


def test_what_only_a_long_context_would_show_is_declined(bases, tmp_path):
    base = shutil.copytree(bases("phi3"), tmp_path / "longrope")
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    config = json.loads((base / "config.json").read_text())
    config |= {"rope_parameters": rope, "original_max_position_embeddings": 1024}
    (base / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="RoPE changes past 1024 tokens"), real_engine(str(base), runner="generic"):
        pass
    with real_engine(str(base), max_seq=1024) as engine:
        assert engine.info.runner.startswith("generic")


def test_the_context_is_not_cut_to_batch_unless_that_is_asked_for(bases, caplog):
    with real_engine(bases("gemma3"), kv_memory=MIB) as engine:
        assert (engine.info.runner, engine.info.context) == ("stock", 4096)
    assert "To batch, lower --max-seq or raise --kv-memory" in caplog.text
    with real_engine(bases("gemma3"), kv_memory=MIB, runner="generic") as engine:
        assert 2048 < engine.info.context < 4096  # 2,048 if the layer with a window stored it all


TOWER = {"hidden_size": 64, "intermediate_size": 64, "patch_size": 4}
SIGLIP = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
WITH_VISION = {
    "gemma3": ("gemma3", SIGLIP, {"mm_tokens_per_image": 4}),
    "qwen3_5": ("qwen3_5", TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}, {}),
    "idefics3": ("llama", SIGLIP, {"pad_token_id": None}),  # SmolVLM, which has no class for text alone
}


def with_vision(bases, folder, model_type):
    text, vision, more = WITH_VISION[model_type]
    text_config = AutoConfig.from_pretrained(bases(text)).to_dict()
    config = AutoConfig.for_model(model_type, text_config=text_config, vision_config=vision, **more)
    model = AutoModelForImageTextToText.from_config(config).eval()
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize("model_type", WITH_VISION)
def test_a_vision_language_base_is_batched_for_text(bases, tmp_path, model_type):
    model, job = with_vision(bases, tmp_path, model_type), job_for(None, prompt_of(20))
    with real_engine(str(tmp_path)) as engine:
        assert engine.info.runner.startswith("generic")
        assert largest_error(model, job, run_all(engine, [job])[0]) < 1e-3


def test_a_model_that_writes_no_text_is_refused_in_a_sentence(tmp_path):
    AutoConfig.for_model("vit").save_pretrained(tmp_path)
    with pytest.raises(StartupError, match="is a vit model, which does not continue text"), real_engine(str(tmp_path)):
        pass
