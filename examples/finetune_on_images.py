"""Teach a tiny Gemma 3 to name colours, with its vision tower and language model on two ranks.

    python examples/finetune_on_images.py tuned

It makes its own model and images, so it downloads nothing. For a real model, pass its name to
`from_pretrained`, and take the samples from its processor.
"""

# ruff: noqa: E402
import argparse
import tempfile
import warnings

# Before the imports, where Megatron lists the GPU libraries that it lacks. The ranks run it too.
warnings.filterwarnings("ignore", module=r"(megatron|torch)\.")

import torch

from pgkit import Layout, ModuleGroups
from pgkit.hf import from_pretrained, save_pretrained
from pgkit.testing import run_ranks
from pgkit.training import get_optimizer, pack, train_step

IMAGE, QUESTION, RED, GREEN, BLUE = range(3, 8)  # the tokens
STEPS = 20


def sample(colour):
    """What a processor gives for an image of four tokens and a question, with labels."""
    pixels = torch.zeros(1, 3, 8, 8)
    pixels[:, colour - RED] = 1
    tokens = torch.tensor([[IMAGE] * 4 + [QUESTION]])
    labels = torch.tensor([[-100] * 4 + [colour]])  # only the answer counts
    return {"input_ids": tokens, "pixel_values": pixels, "labels": labels}


def finetune(name, folder):
    """Runs on each rank."""
    layouts = {"vision": Layout(ranks=[0]), "language": Layout(ranks=[1])}
    with ModuleGroups.create(layouts) as groups:
        model = from_pretrained(name, groups=groups)
        optimizer = get_optimizer(model, {"lr": 3e-3})
        batch = pack([sample(colour) for colour in (RED, GREEN, BLUE)], 64, groups=groups)
        losses = [train_step(model, optimizer, batch).loss for _ in range(STEPS)]
        save_pretrained(model, folder)
    return losses


def main(folder):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = Gemma3Config(
        text_config=sizes | {"vocab_size": 8, "head_dim": 8},
        vision_config=sizes | {"num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    )
    torch.manual_seed(0)
    untrained = Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(untrained.model.multi_modal_projector.mm_input_projection_weight, std=0.1)
    with tempfile.TemporaryDirectory() as base:
        untrained.save_pretrained(base)
        losses = run_ranks(finetune, 2, base, folder, timeout=600)[0]
    print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")

    tuned = Gemma3ForConditionalGeneration.from_pretrained(folder)
    names = {RED: "red", GREEN: "green", BLUE: "blue"}
    for colour, name in names.items():
        given = sample(colour)
        tokens, pixels = given["input_ids"], given["pixel_values"]
        logits = tuned(tokens, pixels, token_type_ids=(tokens == IMAGE).long()).logits
        print(f"The {name} image is {names.get(int(logits[0, -1].argmax()))}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="where to save the fine-tuned model")
    main(parser.parse_args().folder)
