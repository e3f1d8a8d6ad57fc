"""Only for pickles, which name three classes by a path under `pgkit.mcore`."""

from pgkit._core.compat.megatron import attention, audit, padding  # noqa: F401
