"""`LLMReceiver`."""

import pkgutil
import uuid
from datetime import timedelta
from typing import Any, Self

import torch.distributed as dist

from pgkit.arguments import as_count
from pgkit.errors import ConfigError, GroupError
from pgkit.rollout.transfer import seconds_of
from pgkit.tensors.transfer.rounds import DEFAULT_BUCKET_BYTES

_EXTENSION = "pgkit.integrations.vllm.WorkerExtension"


class LLMReceiver:
    """Puts a `WeightReceiver` in each worker of a vLLM engine, which takes only its own slices.

    Args:
        llm: A `vllm.LLM`, whose `worker_extension_cls` is
            `"pgkit.integrations.vllm.WorkerExtension"`, or names a subclass of that.
        store: The `TCPStore` that the `WeightSender` has. The workers connect to its host.
        index: This engine's number, from 0.
        count: How many engines there are, all with as many workers. The sender's `receivers`
            counts the workers of all.
        bucket_bytes: As for `WeightReceiver`.
        backend: As for `WeightReceiver`.
        timeout: As for `WeightReceiver`.

    Attributes:
        version: That of the engine's weights, or `None` before the first hand-over and while they
            are not whole.

    Raises:
        ConfigError: On both sides, if the models differ, or if vLLM does not keep its weights as it
            loads them, as when it quantises them. Nothing has been sent.
        GroupError: Another process did not come. The message names it.
    """

    version: int | None

    def __init__(
        self,
        llm: Any,
        store: dist.TCPStore,
        *,
        index: int = 0,
        count: int = 1,
        bucket_bytes: int = DEFAULT_BUCKET_BYTES,
        backend: str | None = None,
        timeout: timedelta | float | None = None,
    ) -> None:
        if not hasattr(llm, "llm_engine"):
            raise ConfigError(f"llm is a {type(llm).__name__}. Give a vllm.LLM.")
        if not isinstance(store, dist.TCPStore):
            raise ConfigError(f"store is a {type(store).__name__}. vLLM's workers need a TCPStore.")
        self._engine = llm.llm_engine
        parallel = self._engine.vllm_config.parallel_config
        extension = parallel.worker_extension_cls
        if not (extension and hasattr(pkgutil.resolve_name(extension), "pgkit_call")):
            raise ConfigError(f"Make the LLM with worker_extension_cls={_EXTENSION!r}.")
        count, workers = as_count("count", count), parallel.world_size
        self._key, self.version = uuid.uuid4().hex, None
        self._in_workers(
            "connect",
            host=store.host,
            port=store.port,
            first=as_count("index", index, 0, count - 1) * workers,
            count=count * workers,
            bucket_bytes=bucket_bytes,
            backend=backend,
            timeout=seconds_of(store, timeout),
        )

    def receive(self) -> int:
        """Wait for the sender's `send`, and give the weights' version.

        It also empties vLLM's caches of prefixes and of encoded images, even if it fails. Requests
        that are under way compute their prefixes again. Wake sleeping weights first.

        Raises:
            ConfigError: A sender cannot send now. Nothing was written.
            GroupError: A process was lost, came too late or has closed. `version` says whether the
                weights are whole. Make new ends on both sides.
        """
        self.version = None
        try:
            version: int = self._in_workers("receive")[0]
        finally:
            self._forget_results()
            versions = set(self._in_workers("version"))
            self.version = versions.pop() if len(versions) == 1 else None
        return version

    def close(self) -> None:
        """The others' next call raises at once. A second call does nothing."""
        self._in_workers("close")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _forget_results(self) -> None:
        self._engine.reset_encoder_cache()
        shares_cache = self._engine.vllm_config.kv_transfer_config is not None
        if not self._engine.reset_prefix_cache(True, shares_cache):
            raise GroupError("vLLM could not reset its prefix cache. Start the engine again.")

    def _in_workers(self, step: str, **arguments: object) -> list[Any]:
        answers = self._engine.collective_rpc("pgkit_call", args=(self._key, step, arguments))
        for answer in answers:
            if answer.get("error") == "ConfigError":
                raise ConfigError(answer["message"])
            if "error" in answer:
                kind = "" if answer["error"] == "GroupError" else f"{answer['error']}: "
                raise GroupError(kind + answer["message"])
        return [answer["result"] for answer in answers]
