"""GRPO on sums, with the rollout in a process outside the trainer's world. Run it again to resume.

torchrun --nproc-per-node 2 examples/grpo.py --out grpo-run
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import random

import torch
import torch.distributed as dist

from pgkit import Layout, ProcessGroupCollection, checkpoint, hf, training
from pgkit.rollout import WeightReceiver, WeightSender

PROMPTS, GROUP, NEW_TOKENS = 4, 8, 6


def open_store():
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def reward(text, answer):
    """A right answer counts most. Digits count a little, so that a weak model has a start."""
    return (text.split()[:1] == [answer]) + 0.5 * sum(map(str.isdigit, text)) / max(len(text), 1)


def roll_out(name, steps):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    policy = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, store = AutoTokenizer.from_pretrained(name), open_store()
    sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0}
    policy.generation_config.update(eos_token_id=None, max_new_tokens=NEW_TOKENS)
    with WeightReceiver(store, policy.state_dict(), index=0, count=1) as receiver:
        while receiver.version != steps - 1:
            step, samples = receiver.receive(), []
            draw = random.Random(torch.manual_seed(step).initial_seed())
            for a, b in (draw.sample(range(10), 2) for _ in range(PROMPTS)):
                prompt = tokenizer(f"{a}+{b}=", return_tensors="pt").input_ids
                rows = policy.generate(prompt, num_return_sequences=GROUP, **sampling)
                texts = tokenizer.batch_decode(rows[:, -NEW_TOKENS:])
                rewards = torch.tensor([reward(text, str(a + b)) for text in texts])
                advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
                samples += zip(rows.tolist(), rewards.tolist(), advantages.tolist(), strict=True)
            store.set(f"samples/{step}", json.dumps(samples))


def sample_of(tokens, advantage):
    tokens = torch.tensor(tokens)
    generated = torch.arange(1, len(tokens)) >= len(tokens) - NEW_TOKENS
    labels = tokens[1:].where(generated, -100)
    return {"input_ids": tokens[:-1], "labels": labels, "advantage": advantage}


def grpo_loss(values, microbatch):
    """Each batch is used once, so the ratio to the sampling policy is 1 and needs no clipping."""
    return -values.log_probs * microbatch["advantage"], {"entropy": values.entropy}


def train(args, groups):
    model = hf.from_pretrained(args.model, groups=groups, dtype="fp32")
    optimizer, start, store = training.get_optimizer(model, {"lr": args.lr}), 0, open_store()
    with contextlib.suppress(checkpoint.NoCheckpointError):
        start = checkpoint.load_checkpoint(args.out, model, optimizer).iteration
    if start >= args.steps:
        return
    if dist.get_rank() == 0:
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=roll_out, args=(args.model, args.steps), daemon=True).start()
    options = {"loss_fn": grpo_loss, "entropy": True, "reduction": "sequence_mean"}
    with WeightSender(model, store, receivers=1) as sender:
        for step in range(start, args.steps):
            rollouts = json.loads(store.get(f"samples/{sender.send(step)}"))
            samples = [sample_of(tokens, advantage) for tokens, _, advantage in rollouts]
            microbatches = training.pack(samples, 512, groups=groups, share_prefixes=True)
            result = training.train_step(model, optimizer, microbatches, **options)
            if dist.get_rank() == 0:
                mean = sum(each for _, each, _ in rollouts) / len(rollouts)
                print(f"step {step} reward {mean:.3f} entropy {result.metrics['entropy']:.3f}")
            if (step + 1) % 10 == 0 or step + 1 == args.steps:
                checkpoint.save_checkpoint(args.out, step + 1, model, optimizer, keep=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="grpo-run")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=1e-5)
    dist.init_process_group()
    with ProcessGroupCollection.create(Layout(dist.get_world_size())) as groups:
        train(parser.parse_args(), groups)
