"""The end of a hand-over that runs inside a vLLM worker."""

import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pgkit.arguments import Json
from pgkit.errors import ConfigError, listed
from pgkit.integrations.vllm.slices import TracedLoad
from pgkit.rollout.receiver import WeightReceiver
from pgkit.rollout.targets import Targets, weight_shapes

# The others repack the experts' weights after loading.
_PLAIN_EXPERTS = ("TRITON", "BATCHED_TRITON", "CPU")
_TEXT_MODEL = re.compile(r"^model\.(?=layers\.|embed_tokens\.|norm\.)")


class WorkerExtension:
    """What an `LLM` needs as its `worker_extension_cls`, so that an `LLMReceiver` can reach it."""

    rank: int
    vllm_config: Any
    get_model: Callable[[], Any]

    def pgkit_call(self, key: str, step: str, arguments: Json) -> Json:
        """It returns an error and does not raise it, since vLLM would read no further answers.

        Each `LLMReceiver` has its own `key`, so that closing an old one leaves a new one open.
        """
        receivers = vars(self).setdefault("_pgkit_receivers", {})
        try:
            if step == "connect":
                receivers[key] = self._pgkit_connect(**arguments)
                return {"result": None}
            own = receivers[key]
            return {"result": own.version if step == "version" else getattr(own, step)()}
        except Exception as error:
            return {"error": type(error).__name__, "message": str(error)}

    def _pgkit_connect(
        self, host: str, port: int, first: int, timeout: float, **rest: Any
    ) -> WeightReceiver:
        store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout))
        return _ModelReceiver(
            store,
            self.get_model(),
            self.vllm_config,
            index=first + self.rank,
            timeout=timeout,
            **rest,
        )


class _ModelReceiver(WeightReceiver):
    """It looks at the model only once the senders are there, so that they hear of a refusal."""

    def __init__(self, store: dist.Store, model: Any, config: Any, **options: Any) -> None:
        self._model, self._config = model, config
        super().__init__(store, dict(model.named_parameters()), **options)

    def receive(self) -> int:
        version = super().receive()
        with torch.inference_mode():
            self._convert()
        return version

    def _targets_for(self, catalogue: bytes) -> Targets:
        _require_plain_weights(self._model, self._config)
        shapes, model = weight_shapes(catalogue), self._model
        is_multimodal = hasattr(model, "get_language_model")
        start = "model.language_model." if is_multimodal else "model."
        names = {_TEXT_MODEL.sub(start, name): name for name in shapes}
        loading = TracedLoad(model, {theirs: shapes[name] for theirs, name in names.items()})
        # A trainer may have only the text part, and then the tower stays as it is.
        needed = (model.get_language_model() if is_multimodal else model).named_parameters()
        if missing := [name for name, each in needed if not loading.writes(each)]:
            raise ConfigError(
                f"The trainer has no weights for vLLM's {listed(missing, 4)}. Start both from the "
                "same model."
            )
        with torch.inference_mode():
            for view in loading.zeroed:
                view.zero_()
        self._convert = loading.convert
        return {names[theirs]: slices for theirs, slices in loading.slices.items()}


def _require_plain_weights(model: Any, config: Any) -> None:
    """A receiver writes in place, so the weights must lie as they were loaded."""
    settings = {
        "quantization": config.model_config.quantization,
        "enable_lora": config.lora_config is not None,
        "enable_eplb": config.parallel_config.enable_eplb,
        "cpu_offload_gb": config.offload_config.uva.cpu_offload_gb,
        "offload_group_size": config.offload_config.prefetch.offload_group_size,
    }
    for name, value in settings.items():
        if value:
            raise ConfigError(f"A receiver cannot write to vLLM with {name}={value!r}. Drop that.")
    for module in model.modules():
        if hasattr(module, "w13_weight"):
            backend = module.quant_method.unquantized_backend.name
            if backend not in _PLAIN_EXPERTS:
                raise ConfigError(
                    f"vLLM's {backend} kernels repack the experts. Start it with "
                    "moe_backend='triton'."
                )
