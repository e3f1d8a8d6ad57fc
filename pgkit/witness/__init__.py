"""Show which samples' gradients really reached the optimizer."""

import pgkit.upstream.megatron  # noqa: F401
from pgkit.witness.audit import Audit, StageAudit
from pgkit.witness.install import install_witness
from pgkit.witness.witness import Witness

__all__ = ["Audit", "StageAudit", "Witness", "install_witness"]
