"""Show which samples' gradients really reached the optimizer."""

import pgkit._core.compat.megatron  # noqa: F401
from pgkit.witness._audit import Audit, StageAudit
from pgkit.witness._install import install_witness
from pgkit.witness._witness import Witness

__all__ = ["Audit", "StageAudit", "Witness", "install_witness"]
