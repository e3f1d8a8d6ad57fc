"""Show which samples' gradients really reached the optimizer.

1. Before and after each chunk's decoder sits a parameter with one row per id. Activations pass it
   untouched. In backward, a row's gradient is 1 if any element of its tokens' gradient is not zero.
   That cannot cancel, vanish in bf16, or overflow in fp16. For a sample that sends no gradient into
   the last layer, a token that counts in the loss is enough.
2. DDP accumulates and reduces these gradients with the model's own.
3. As the optimizer's step begins, the witness takes them, and the ranks merge what they found in
   one all-reduce of two bytes per id. The optimizer sees zeros, so the rows stay out of the
   gradient norm, clipping and weight decay, and never have momentum.
4. If the weights are then updated, the count of each id that arrived goes up by one.
"""

import pgkit.upstream.megatron  # noqa: F401
from pgkit.witness.audit import Audit, StageAudit
from pgkit.witness.install import install_witness
from pgkit.witness.witness import Witness

__all__ = ["Audit", "StageAudit", "Witness", "install_witness"]
