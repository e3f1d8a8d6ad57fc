"""Fine-tune a Hugging Face model on a pipeline, generate under tensor parallelism, and export it.

    python examples/finetune_and_roll_out.py tuned

It starts three ranks on the CPU, and needs about 5 GiB of memory.
"""

# ruff: noqa: E402
import argparse
import warnings

# Before the imports, where Megatron lists the GPU libraries that it lacks. The ranks run it too.
warnings.filterwarnings("ignore", module=r"(megatron|torch)\.")

import torch

from pgkit import Layout, ProcessGroupCollection
from pgkit.hf import from_pretrained, save_pretrained
from pgkit.reshard import Resharder
from pgkit.testing import run_ranks
from pgkit.training import get_optimizer, train_step

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "What is pgkit?", "pgkit moves weights between layouts."
STEPS = 5


def generate(model, groups, prompt, stop, most=12):
    """Greedy decoding on a model without a pipeline. Every TP rank gets the same tokens."""
    tokens = torch.tensor([prompt], device=groups.device)
    with groups.activate(), torch.no_grad():
        for _ in range(most):
            logits = model[0](tokens, None, None, runtime_gather_output=True)
            tokens = torch.cat([tokens, logits[:, -1:].argmax(-1)], dim=1)
            if tokens[0, -1] == stop:
                break
    return tokens[0, len(prompt) :].tolist()


def finetune_and_roll_out(prompt, answer, folder):
    """Runs on each rank."""
    tokens = torch.tensor([prompt + answer])
    labels = torch.tensor([[-100] * (len(prompt) - 1) + answer])  # only the answer counts
    microbatch = {"input_ids": tokens[:, :-1], "labels": labels}
    with (
        ProcessGroupCollection.create(Layout(pp=3)) as pipeline,
        ProcessGroupCollection.create(Layout(tp=3)) as tensor_parallel,
    ):
        trainer = from_pretrained(MODEL, groups=pipeline, dtype="fp32")
        rollout = from_pretrained(MODEL, groups=tensor_parallel, dtype="fp32", wrap_with_ddp=False)
        rollout[0].eval()
        before = generate(rollout, tensor_parallel, prompt, stop=answer[-1])

        optimizer = get_optimizer(trainer, {"lr": 1e-4})
        losses = [train_step(trainer, optimizer, [microbatch]).loss for _ in range(STEPS)]
        with Resharder(trainer, rollout, source=pipeline, target=tensor_parallel) as resharder:
            resharder.run()
        after = generate(rollout, tensor_parallel, prompt, stop=answer[-1])
        save_pretrained(rollout, folder)
    return before, losses, after


def main(folder):
    from transformers import AutoTokenizer  # here, since the ranks have no use for it

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    answer = tokenizer.encode(ANSWER + tokenizer.eos_token)

    before, losses, after = run_ranks(
        finetune_and_roll_out, 3, prompt, answer, folder, timeout=900
    )[0]
    tokenizer.save_pretrained(folder)
    print("Before:", tokenizer.decode(before, skip_special_tokens=True))
    print("Losses:", *(f"{loss:.3f}" for loss in losses))
    print("After:", tokenizer.decode(after, skip_special_tokens=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where to save the fine-tuned model")
    main(parser.parse_args().folder)
