"""GGUF adapters, in and out."""

import json
import shutil

import gguf
import numpy as np
import pytest
from typer.testing import CliRunner

from adapter_hub import serve
from adapter_hub.cli.app import app
from adapter_hub.errors import HubError
from tests.exchange.conftest import close_to
from tests.support import gguf_files, tiny
from tests.support.hubs import running_hub, wait_for
from tests.support.model_hub import fake_model_hub


def run(hub, *arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--url", hub.url, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def tensors_in(path):
    return {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(path).tensors}


def test_a_gguf_adapter_registers_from_any_source(llama, tmp_path, monkeypatch):
    hub = llama.hub
    (folder := tmp_path / "repo").mkdir()
    url = {"general.base_model.0.repo_url": "https://example.org/me/tiny"}
    path = gguf_files.write_adapter(llama.base, llama.adapter, folder / "Lora-F32.GGUF", url)
    record = hub.add("g", path)
    assert record["report"]["trained_on"] == "me/tiny"
    assert hub.scores("g") == close_to(llama.model, llama.adapter)
    archive = shutil.make_archive(tmp_path / "packed", "zip", folder)
    with fake_model_hub(monkeypatch, "me/lora", "main", folder):
        others = [hub.ok("POST", "/admin/adapters", name="g", repo="me/lora", revision="main")]
    others += [run(hub, "add", "g", source) for source in (path, folder, archive)]
    others += [hub.add("g", folder), hub.post("/admin/adapters?name=g", content=path.read_bytes()).json()]
    assert {other["digest"] for other in others} == {record["digest"]}


def test_it_fits_a_transformers_base_too_and_keeps_its_ranks_and_tables(llama, tmp_path):
    options = {"target_modules": ["q_proj", "k_proj", "embed_tokens", "lm_head"], "rank_pattern": {"k_proj": 2}}
    adapter = tiny.make_adapter(llama.base, tmp_path / "a", **options)
    path = gguf_files.write_adapter(llama.base, adapter, tmp_path / "a.gguf")
    with running_hub(
        llama.base, tmp_path / "data", adapters=(("a", str(path)),), aliases=("x",), default_model="a"
    ) as hub:
        assert hub.scores("x") == close_to(tiny.reference(llama.base), adapter)
        run(hub, "export", "a", tmp_path / "out.gguf")
    ours, theirs = tensors_in(tmp_path / "out.gguf"), tensors_in(path)
    assert ours.keys() == theirs.keys() and all(np.array_equal(ours[name], theirs[name]) for name in ours)


def test_several_loras_at_start_up_are_applied_together(llama, tmp_path):
    half = gguf_files.write_adapter(llama.base, llama.adapter, tmp_path / "a.gguf", {"adapter.lora.alpha": 3.0})
    rest = gguf_files.write_adapter(llama.base, llama.adapter, tmp_path / "b.gguf", {"adapter.lora.alpha": 5.0})
    options = {"adapters": (("a", str(half)), ("b", str(rest))), "default_blend": ("a", "b"), "default_model": "a+b"}
    with running_hub(str(llama.path), tmp_path / "data", **options) as hub:
        assert hub.scores(None) == close_to(llama.model, llama.adapter)


Q = "blk.0.attn_q.weight"
REFUSED = {
    "whole model": {"metadata": {"general.type": "model"}},
    "control_vector": {"metadata": {"adapter.type": "control_vector"}},
    "aLoRA": {"metadata": {"adapter.alora.invocation_tokens": [1, 2]}},
    "is for mamba": {"metadata": {"general.architecture": "mamba"}},
    "is for a qwen2 model": {"metadata": {"general.architecture": "qwen2"}},
    "not a number": {"metadata": {"adapter.lora.alpha": "8"}},
    "blk.0.attn_norm.weight is not LoRA": {"tensors": {"blk.0.attn_norm.weight": np.ones(64, np.float32)}},
    "lora_A is missing": {"tensors": {f"{Q}.lora_a": None}},
    "NaN": {"tensors": {f"{Q}.lora_a": np.full((4, 64), np.nan, np.float16)}},
    "widths 64 -> 33": {"tensors": {f"{Q}.lora_b": np.ones((33, 4), np.float32)}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_plain_lora_would_get_wrong_is_refused(llama, tmp_path, cause):
    path = gguf_files.write_adapter(llama.base, llama.adapter, tmp_path / "x.gguf", **REFUSED[cause])
    response = llama.hub.post("/admin/adapters", json={"name": "bad", "path": str(path)})
    assert response.is_client_error and cause in response.json()["error"]["message"]


def test_a_damaged_header_is_never_a_fault_of_the_hub(llama, tmp_path):
    whole = gguf_files.write_adapter(llama.base, llama.adapter, tmp_path / "x.gguf").read_bytes()
    for at in range(4, 400, 7):
        response = llama.hub.post("/admin/adapters?name=bad", content=whole[:at] + b"\xff" * 8 + whole[at + 8 :])
        assert not response.is_server_error, (at, response.text)


def test_an_export_comes_back_with_its_answers_settings_and_card(llama, tmp_path):
    hub = llama.hub
    adapter = tiny.make_adapter(llama.base, tmp_path / "a", use_rslora=True, alpha_pattern={"up_proj": 3})
    (adapter / "chat_template.jinja").write_text("Own. " + tiny.CHATML)
    record = hub.add("out", adapter, system="Be | `brief`.", temperature=0.5)
    rows = [{"messages": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "world"}]}]
    run_id = hub.ok("POST", "/admin/evals", models=["out"], data=rows, filename="rows.jsonl", max_tokens=2)["id"]
    wait_for(lambda: hub.ok("GET", f"/admin/evals/{run_id}")["status"] == "done")
    loss = hub.ok("GET", f"/admin/evals/{run_id}")["models"]["out"]["loss"]

    left_out = " ".join(run(hub, "export", "out", tmp_path / "new" / "mine.gguf")["left_out"])
    assert "--chat-template-file mine.jinja" in left_out and "system" in left_out
    card = (tmp_path / "new" / "mine.md").read_text()
    for fact in (record["digest"], "tiny-llama", run_id, f"{loss:.4g}", "--lora mine.gguf", "--temp 0.5", r"Be \| `"):
        assert fact in card
    assert (tmp_path / "new" / "mine.jinja").read_text().startswith("Own. ")
    assert hub.add("back", tmp_path / "new" / "mine.gguf")["settings"] == record["settings"]
    assert hub.scores("back") == close_to(llama.model, adapter)
    assert hub.prompt(model="back")["prompt"] == hub.prompt(model="out")["prompt"]
    with pytest.raises(HubError, match="left alone"):
        run(hub, "export", "a", tmp_path / "new" / "mine.gguf")
    run(hub, "export", "out", tmp_path / "peft")
    assert run_id in (tmp_path / "peft" / "README.md").read_text()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "trained copy"),
        ({"trainable_token_indices": [5]}, "added tokens"),
    ],
)
def test_what_gguf_cannot_hold_is_refused_and_nothing_is_written(llama, tmp_path, options, cause):
    llama.hub.add("more", tiny.make_adapter(llama.base, tmp_path / "a", **options))
    with pytest.raises(HubError, match=f"cannot hold .*{cause}.*--format merged"):
        run(llama.hub, "export", "more", tmp_path / "x.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_llama_server_script_changes_in_one_word(monkeypatch):
    served = []
    monkeypatch.setattr(serve, "serve", served.append)
    monkeypatch.setattr("adapter_hub.cli.serve._prepare_process", lambda _: None)

    def settings_of(line):
        result = CliRunner().invoke(app, ["serve", *line.split()])
        return served.pop() if result.exit_code == 0 else result.output

    one = settings_of("-m m.gguf --lora dir/my+lora.gguf -c 512 --alias gpt-4,local")
    assert (one.bases, one.adapters, one.max_seq) == (("m.gguf",), (("my+lora", "dir/my+lora.gguf"),), 512)
    assert (one.default_model, one.aliases, one.port, one.unknown_model) == (
        "my+lora",
        ("gpt-4", "local"),
        8080,
        "default",
    )
    two = settings_of("-hf me/m -c 0 --port 8000 --lora a/x.gguf --lora b/x.gguf --lora-init-without-apply")
    assert (two.bases, two.max_seq, two.port, two.default_model) == (("me/m:latest",), None, 8000, "base")
    assert len(dict(two.adapters)) == 2
    both = settings_of("-m m.gguf --lora a.gguf,b.gguf")
    assert (both.default_model, both.default_blend) == ("a+b", ("a", "b"))
    assert (settings_of("--base m.gguf").port, settings_of("--base m.gguf").unknown_model) == (8000, "error")
    assert "Give the base once" in settings_of("") and "Give the base once" in settings_of("-m a --base b")
