"""Which files an export has, and what its JSON files say. Pure."""

import attrs

from pgkit.arguments import Json, dtype_spelled
from pgkit.families.fields import CONFIG, head_class
from pgkit.families.hub import GENERATION_CONFIG
from pgkit.families.multimodal import whole_config
from pgkit.families.peft_multimodal import for_multimodal_model, in_multimodal
from pgkit.families.weights import Weight
from pgkit.families.writing import PART_OF, portable_config, with_predictions
from pgkit.hf.gathering import batches
from pgkit.hf.head import BY_SEQUENCE, BY_TOKEN
from pgkit.hf.pretrained import Pretrained
from pgkit.hf.source import ADAPTER_CONFIG, ADAPTER_FILE, INDEX, SINGLE

_TASKS = {None: "CAUSAL_LM", BY_SEQUENCE: "SEQ_CLS", BY_TOKEN: "TOKEN_CLS"}


@attrs.frozen(eq=False)
class FilePlan:
    """`nested` is whether an adapter is loaded onto a multimodal model, and has its names."""

    source: Pretrained
    max_file_bytes: int
    nested: bool

    @property
    def nbytes(self) -> int:
        return sum(map(self.source.nbytes, self.source.weights))

    def files(self) -> dict[str, list[Weight]]:
        if self.source.lora:
            return {ADAPTER_FILE: self.source.weights}
        runs = batches(self.source.weights, self.max_file_bytes, self.source.nbytes)
        if len(runs) == 1:
            return {SINGLE: runs[0]}
        return {f"model-{n:05}-of-{len(runs):05}.safetensors": run for n, run in enumerate(runs, 1)}

    def name_in_file(self, name: str) -> str:
        return in_multimodal(name) if self.source.lora and self.nested else name

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor that the export stands for, by every name that it may have."""
        return {place.name: place.shape for w in self.source.weights for place in w.places}

    def documents(self, config: Json, generation: Json | None, base: str | None) -> Json:
        """The content of each JSON file. An adapter names its `base`."""
        documents = self._of_adapter(config, base) if self.source.lora else self._of_model(config)
        return documents if generation is None else documents | {GENERATION_CONFIG: generation}

    def _of_adapter(self, config: Json, base: str | None) -> Json:
        lora, shape = self.source.lora or {}, self.source.architecture
        about = {
            "peft_type": "LORA",
            "task_type": _TASKS[head_class(config) if shape.labels else None],
            "inference_mode": True,
            "base_model_name_or_path": base,
            "modules_to_save": ["score"] if shape.labels else None,
        }
        return {
            ADAPTER_CONFIG: (for_multimodal_model(shape, lora) if self.nested else lora) | about
        }

    def _of_model(self, config: Json) -> Json:
        shape, dtype = self.source.architecture, dtype_spelled(self.source.dtype)
        portable = portable_config(config, dtype, with_head=bool(shape.labels))
        documents: Json = {CONFIG: with_predictions(portable, shape.predictions)}
        if self.source.is_whole:
            documents[CONFIG] = whole_config(config[PART_OF], documents[CONFIG])
        if SINGLE not in (files := self.files()):
            weight_map = {w.name: name for name, weights in files.items() for w in weights}
            documents[INDEX] = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
        return documents
