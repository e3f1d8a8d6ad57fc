"""Moves and reduces host tensors between the ranks of one communicator, over gloo."""

import contextlib
from datetime import timedelta

import torch
import torch.distributed as dist

MESSAGES, COLLECTIVES, _UNUSED = range(3)  # gloo's tags. NCCL has none, and matches by order.
_Op = dist.ReduceOp
_FOR_BOOL = {_Op.SUM: _Op.MAX, _Op.PRODUCT: _Op.MIN}


class PeerLostError(Exception):
    """A peer has gone, or did not come in time."""


class Transport:
    def __init__(self, store, rank, size, timeout):
        self.rank, self.size = rank, size
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout) if size > 1 else None

    def exchange(self, sends, receives, tag=COLLECTIVES):
        """Both are lists of `(peer, tensor)`, and all of them are under way at once."""
        to_self = [tensor.clone() for peer, tensor in sends if peer == self.rank]
        from_self = [tensor for peer, tensor in receives if peer == self.rank]
        for sent, target in zip(to_self, from_self, strict=True):
            target.copy_(sent.reshape(target.shape))
        outgoing, incoming = self._staged(sends), self._staged(receives)
        with _noticing_loss():
            works = [self._gloo.recv([dense], peer, tag) for peer, _, dense in incoming]
            works += [self._gloo.send([dense], peer, tag) for peer, _, dense in outgoing]
            for work in works:
                work.wait()
        for _, target, dense in incoming:
            target.copy_(dense)

    def reduced(self, tensor, op):
        """A new tensor with the reduction over all ranks."""
        kind, factor = op.__getstate__()
        if isinstance(factor, torch.Tensor) and factor.is_cuda:
            factor = torch.ops.simulated_gpu.on_host(factor)
        total = (tensor * factor if kind == _Op.PREMUL_SUM else tensor.clone()).contiguous()
        options = dist.AllreduceOptions()
        options.reduceOp = _Op.SUM if kind in (_Op.AVG, _Op.PREMUL_SUM) else kind
        if total.dtype == torch.bool:
            options.reduceOp, total = _FOR_BOOL.get(kind, kind), total.to(torch.uint8)
        if self._gloo:
            with _noticing_loss():
                self._gloo.allreduce([total], options).wait()
        return total / self.size if kind == _Op.AVG else total

    def break_off(self):
        """Ends this rank's open operations: a receive that times out closes gloo's sockets."""
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                self._gloo.recv([torch.zeros(1)], peer, _UNUSED).wait(timedelta(milliseconds=1))

    def _staged(self, messages):
        return [(p, t, t.contiguous()) for p, t in messages if p != self.rank and t.numel()]


@contextlib.contextmanager
def _noticing_loss():
    try:
        yield
    except RuntimeError as error:
        raise PeerLostError from error
