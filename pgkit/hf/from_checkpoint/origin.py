"""Which model a checkpoint is of: what it records, with what the user says and its keys show."""

import re
from pathlib import Path

import attrs

from pgkit.arguments import Json
from pgkit.checkpoint.origin import StoredOrigin
from pgkit.checkpoint.storage.keys import LORA_ITEM
from pgkit.errors import ConfigError
from pgkit.families.fields import CONFIG, config_dict, read_architecture, read_json
from pgkit.families.hub import generation_config_of
from pgkit.families.peft_config import read_peft_config
from pgkit.families.table import OUTPUT
from pgkit.families.weights import Address, weights_of
from pgkit.hf.files import DTYPES
from pgkit.hf.from_checkpoint.base import headers_in
from pgkit.hf.from_checkpoint.stored import StoredWeights
from pgkit.hf.head import with_head
from pgkit.hf.lora import LoraRequest
from pgkit.hf.source import ADAPTER_CONFIG
from pgkit.models.lora import Lora


def origin_in(
    stored: StoredWeights, base: Path | None, config: str | None, lora: str | None
) -> StoredOrigin:
    """`base`, `config` and `lora` are from the flags of those names."""
    folder, origin = stored.reader.folder, StoredOrigin.read(stored.reader)
    if origin is None:
        if (described := config or base) is None:
            raise ConfigError(
                f"{folder} does not record which Hugging Face model it is of. Name that with "
                f"--base, as a folder or a hub name, or give its {CONFIG} with --config."
            )
        origin = _from_files(stored, described, base)
    elif config is not None:
        generation = origin.generation_config or generation_config_of(config)
        given = _with_stored_head(config_dict(config), stored)
        origin = attrs.evolve(origin, config=given, generation_config=generation)
    elif origin.difference:
        said = origin.difference.partition(" Pass hf_config=")[0]
        raise ConfigError(f"{folder}: {said} Give a config that describes it with --config.")
    return _with_adapter(origin, stored, base, lora)


def predictions_in(keys: list[str]) -> int:
    """How many layers of multi-token prediction have keys."""
    return len({found[1] for key in keys if (found := re.match(r"mtp\.layers\.(\d+)", key))})


def _from_files(stored: StoredWeights, described: str | Path, base: Path | None) -> StoredOrigin:
    config = _with_stored_head(config_dict(described), stored)
    shape = attrs.evolve(read_architecture(config), labels=0)
    headers = headers_in(base, config) if base else {}
    narrow = {name for name, dtype in DTYPES.items() if dtype.itemsize < 4}
    wide = (weight.name for weight in weights_of(shape) if weight.float32)
    return StoredOrigin(
        config=config,
        generation_config=generation_config_of(described) or generation_config_of(base),
        narrowed=[name for name in wide if name in headers and headers[name].dtype in narrow],
        has_head=_head_rows(config, stored) is not None,
    )


def _head_rows(config: Json, stored: StoredWeights) -> int | None:
    """The outputs of a head that stands in place of the language model's."""
    place, shape = stored.place(Address(OUTPUT)), read_architecture(config)
    rows = stored.shape(place)[0] if place else None
    return rows if rows in (1, shape.labels) else None


def _with_stored_head(config: Json, stored: StoredWeights) -> Json:
    """A critic was loaded from a language model with `head="value"`."""
    is_new = _head_rows(config, stored) and not read_architecture(config).labels
    return with_head(config, "value", None) if is_new else config


def _with_adapter(
    origin: StoredOrigin, stored: StoredWeights, base: Path | None, given: str | None
) -> StoredOrigin:
    folder = stored.reader.folder
    is_needed = origin.lora is None and any(key.endswith(".lora_A") for key in stored.keys)
    if given is None and is_needed:
        raise ConfigError(
            f"{folder} holds a LoRA adapter, and does not record its settings. Give PEFT's fields "
            f"with --lora, as a JSON file such as an {ADAPTER_CONFIG}."
        )
    if given is None:
        return origin
    if not is_needed:
        reason = "records its adapter's settings" if origin.lora else "holds no adapter"
        raise ConfigError(f"{folder} {reason}. Leave out --lora.")
    path = Path(given).expanduser()
    fields = read_peft_config(read_json(path / ADAPTER_CONFIG if path.is_dir() else path))
    multimodal = bool(base and isinstance(read_json(base / CONFIG).get("text_config"), dict))
    lora = LoraRequest(fields).in_text_names(
        read_architecture(origin.config), multimodal=multimodal
    )
    own = Lora(lora.config).scaling
    scaling = stored.reader.read_object(LORA_ITEM) if LORA_ITEM in stored.reader.items else {}
    for name, saved in scaling.items():
        if own[name] != saved:
            raise ConfigError(
                f"{folder} was saved with lora.{name}={saved!r}, and --lora {given} has "
                f"{own[name]!r}. Give the settings that it was trained with."
            )
    return attrs.evolve(origin, lora=lora.config, nested=lora.nested)
