"""The whole loop on SmolLM2, on a CPU: train by GRPO, judge each checkpoint, serve the best, keep its good replies.

    pip install trl
    python examples/loop.py runs/sums

The task is to answer "3 + 4 =" with "3 + 4 = 7" and nothing more. The base can add, but it talks.
"""

import json
import random
import re
import sys
from difflib import SequenceMatcher
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from adapter_hub import Hub
from adapter_hub.training import PushCheckpoints, Rollouts

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = {"role": "system", "content": "Answer with a number."}
STEPS, MAX_TOKENS = 12, 12


def sums() -> list[dict]:
    rows = [
        {
            "prompt": [SYSTEM, {"role": "user", "content": f"{a} + {b} ="}],
            "answer": f"{a} + {b} = {a + b}",
        }
        for a in range(1, 10)
        for b in range(1, 10)
    ]
    return random.Random(0).sample(rows, len(rows))


def judge(output: str, expected: str) -> dict[str, float]:
    right = float(re.findall(r"\d+", output)[-1:] == expected.split()[-1:])
    return {"right": right, "reward": right * SequenceMatcher(None, output, expected).ratio() ** 2}


def reward(completions: list, answer: list[str], **_: object) -> list[float]:
    return [judge(turns[0]["content"], one)["reward"] for turns, one in zip(completions, answer, strict=True)]


class CpuTrainer(GRPOTrainer):
    """TRL computes log-probabilities with Triton, which needs a GPU. There, use GRPOTrainer itself."""

    def _get_per_token_logps_and_entropies(self, model, input_ids, attention_mask, logits_to_keep, *_, **__):
        logits = model(input_ids, attention_mask=attention_mask, logits_to_keep=logits_to_keep + 1).logits[:, :-1]
        policy = torch.distributions.Categorical(logits=logits / self.temperature, validate_args=False)
        return policy.log_prob(input_ids[:, -logits_to_keep:]), policy.entropy().detach(), None


def train(hub: Hub, rows: list[dict], folder: Path) -> None:
    config = GRPOConfig(
        str(folder / "checkpoints"),
        max_steps=STEPS,
        learning_rate=1e-3,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=MAX_TOKENS,
        temperature=0.8,
        save_steps=4,
        logging_steps=1,
        report_to="none",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": "float32"},
    )
    trainer = CpuTrainer(
        BASE,
        reward,
        config,
        Dataset.from_list(rows),
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
        rollout_func=Rollouts(hub, "policy"),
        callbacks=[PushCheckpoints(hub, "sums")],
    )
    trainer.train()
    print("Reward by step:", *(f"{entry['reward']:.2f}" for entry in trainer.state.log_history if "reward" in entry))


def main(folder: Path) -> None:
    rows = sums()
    held_out, live, training = rows[:16], rows[16:32], rows[32:]
    # The trainer's base is not quantized, so neither is the hub's: it must sample from the policy that is trained.
    with Hub(BASE, quant="none", max_seq=256, kv_memory="256MiB", data_dir=folder / "hub") as hub:
        train(hub, training, folder)

        report = hub.evaluate(held_out, ["base", "sums@*"], scorer=judge, max_tokens=MAX_TOKENS)
        for model, metrics in report["models"].items():
            print(f"{model:<10} right {metrics['right']:.2f}  reward {metrics['reward']:.2f}")
        print("Serving version", hub.promote("sums", best="reward").current)

        hub.configure("sums", record=True)
        answered = hub.generate([row["prompt"] for row in live], model="sums", max_tokens=MAX_TOKENS)
        for row, (reply,) in zip(live, answered, strict=True):
            hub.feedback(reply, judge(reply.text, row["answer"])["reward"])
        good = hub.traffic("sums", min_score=1)

    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in good))
    print(f"{len(good)} of {len(live)} replies were perfect. {folder / 'rows.jsonl'} holds them, for SFTTrainer.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/sums"))
