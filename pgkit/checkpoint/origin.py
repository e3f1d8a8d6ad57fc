"""What a checkpoint records of the Hugging Face model that its weights are of."""

import json
import os
import weakref
from typing import Self

import attrs

from pgkit.arguments import Json
from pgkit.checkpoint.storage.errors import CheckpointError, reading
from pgkit.checkpoint.storage.keys import ORIGIN_ITEM
from pgkit.checkpoint.storage.pickles import encode
from pgkit.checkpoint.storage.reader import CheckingReader
from pgkit.families.built import config_as_built, require_same_weights
from pgkit.models.lora import lora_of
from pgkit.models.parts import is_encoder
from pgkit.models.record import record_of
from pgkit.protocols import Model
from pgkit.upstream.megatron.converted import Origin
from pgkit.upstream.megatron.wrappers import chunks_of

_VERSION = 1
# By a model's first chunk. Holding a config to a model waits for its device, so it is done once.
_encoded: weakref.WeakKeyDictionary[object, bytes] = weakref.WeakKeyDictionary()


@attrs.frozen(kw_only=True)
class StoredOrigin:
    """The fields without a description here are those of `Origin`.

    Attributes:
        folder: Where `source` lies, unless it is a hub name.
        lora: PEFT's fields, if the model has an adapter.
        nested: As in `Lora`.
        difference: Why `config` does not describe the model as it was built, if it does not.
    """

    config: Json
    generation_config: Json | None = None
    narrowed: list[str] = attrs.Factory(list)
    has_head: bool = False
    source: str | None = None
    folder: str | None = None
    lora: Json | None = None
    nested: bool = False
    difference: str | None = None

    @classmethod
    def read(cls, reader: CheckingReader) -> Self | None:
        if ORIGIN_ITEM not in reader.items:
            return None
        with reading(reader.folder):
            fields = json.loads(reader.read_object(ORIGIN_ITEM))
            if (version := fields.pop("version")) != _VERSION:
                raise CheckpointError(
                    f"{reader.folder} describes its model in version {version} of the format. "
                    "Upgrade pgkit."
                )
            return cls(**fields)


def stored_origin(model: Model) -> bytes | None:
    """The item to save, or `None` if the model's config did not come from `convert_config`."""
    chunk = chunks_of(model)[0]
    if chunk not in _encoded and (origin := record_of(chunk).origin):
        language = [each for each in chunks_of(model) if not is_encoder(each)]
        fields = {"version": _VERSION} | attrs.asdict(_described(language, origin), recurse=False)
        _encoded[chunk] = encode([json.dumps(fields, default=str, skipkeys=True)])
    return _encoded.get(chunk)


def _described(model: Model, origin: Origin) -> StoredOrigin:
    config, difference, lora = origin.config, None, lora_of(model)
    try:
        require_same_weights(model, config)
        config = config_as_built(model, config, with_head=False)  # the keys show the tying
    except Exception as error:  # whatever the user has built, it must not stop a save
        difference = str(error)
    source = origin.source
    return StoredOrigin(
        config=config,
        generation_config=origin.generation_config,
        narrowed=sorted(origin.narrowed),
        has_head=origin.has_head,
        source=source,
        folder=os.path.abspath(source) if source and os.path.isdir(source) else None,
        lora=lora.config if lora else None,
        nested=bool(lora and lora.nested),
        difference=difference,
    )
