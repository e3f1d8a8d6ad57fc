"""A task that a tiny model learns in a few steps: to answer in digits.

`python task.py FOLDER` writes a model and prompts where there are none. verl calls `compute_score`.
"""

import string
import sys
import tempfile
from pathlib import Path

import pandas
import tokenizers
import transformers

END = "<|im_end|>"  # verl expects this and a newline of every Qwen's tokenizer
LETTERS = [END, *"\n+=", *string.digits, *string.ascii_lowercase]
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}="


def compute_score(solution_str: str, **unused: object) -> float:
    return sum(map(str.isdigit, solution_str)) / 6


def write_tokenizer(folder: Path) -> None:
    numbers = {letter: number for number, letter in enumerate(LETTERS)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, merges=[]))
    inner.decoder = tokenizers.decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=END, pad_token=END, chat_template=TEMPLATE
    ).save_pretrained(folder)


def write_model(folder: Path) -> None:
    config = transformers.Qwen3Config(
        vocab_size=len(LETTERS),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=64,
        eos_token_id=0,
    )
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    write_tokenizer(folder)


def write_prompts(path: Path) -> None:
    rows = [
        {
            "data_source": "digits",
            "prompt": [{"role": "user", "content": f"{number}+{number**2}"}],
            "reward_model": {"ground_truth": ""},
        }
        for number in range(64)
    ]
    pandas.DataFrame(rows).to_parquet(path)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as unfinished:
        for name, write in (("model", write_model), ("data.parquet", write_prompts)):
            if not (folder / name).exists():
                write(Path(unfinished, name))
                Path(unfinished, name).rename(folder / name)
