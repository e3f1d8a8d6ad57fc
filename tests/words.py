"""A tokenizer of single characters, for programs that want one beside a tiny model."""

import string

from tests.hf import tiny

TEMPLATE = "{% for m in messages %}{{ m.role[0] }}={{ m.content }};{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a={% endif %}"


def save_with_tokenizer(folder, family, **fields):
    model = tiny.reference(family, attention_dropout=0.0, eos_token_id=0, **fields)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model


def save_tokenizer(folder):
    import tokenizers
    import transformers

    letters = ("~;=+ " + string.digits + string.ascii_letters)[: tiny.VOCAB]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(letters)}, []))
    inner.decoder = tokenizers.decoders.Fuse()
    special = {"eos_token": "~", "pad_token": "~", "chat_template": TEMPLATE}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)


def save_as_multimodal(folder):
    """A Gemma 3 with a vision tower. Gives its text weights, under the names that vLLM maps."""
    model = tiny.multimodal_gemma(save_with_tokenizer(folder, "gemma3_text").config)
    model.save_pretrained(folder)
    return {name: p.detach() for name, p in model.named_parameters() if "language_model" in name}
