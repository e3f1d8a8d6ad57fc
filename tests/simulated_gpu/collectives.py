"""NCCL's collectives, under torch's names, each in terms of the transport's two operations."""

import torch.distributed as dist


class Collectives:
    """For a class with `rank`, `size` and `_submit(operation, reads, writes, opts)`.

    An operation runs later, and gets the transport and the host's aliases of both lists.
    """

    def allreduce(self, tensors, opts=None):
        op = _reduce_op(opts)

        def run(transport, _, tensors):
            for tensor in tensors:
                tensor.copy_(transport.reduced(tensor, op))

        return self._submit(run, [], tensors, opts)

    def reduce(self, tensors, opts):
        op, is_root = _reduce_op(opts), opts.rootRank == self.rank()

        def run(transport, reads, writes):
            total = transport.reduced(reads[0], op)
            for tensor in writes:
                tensor.copy_(total)

        return self._submit(run, tensors, tensors if is_root else [], opts)

    def reduce_scatter(self, outputs, inputs, opts=None):
        op = _reduce_op(opts)

        def run(transport, parts, writes):
            totals = [transport.reduced(part, op) for part in parts]
            writes[0].copy_(totals[self.rank()].view_as(writes[0]))

        return self._submit(run, inputs[0], outputs, opts, any_strides=True)

    def reduce_scatter_single_coalesced(self, outputs, inputs, opts=None):
        op = _reduce_op(opts)
        self._require_parts(inputs, outputs)

        def run(transport, wholes, parts):
            for whole, part in zip(wholes, parts, strict=True):
                part.copy_(transport.reduced(whole, op).view(self.size(), *part.shape)[self.rank()])

        return self._submit(run, inputs, outputs, opts)

    def reduce_scatter_single(self, output, input, opts=None):
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def broadcast(self, tensors, opts):
        root = opts.rootRank
        if root != self.rank():
            return self._routed([], [(root, tensors[0])], opts)

        def run(transport, reads, _):
            transport.exchange([(p, reads[0]) for p in range(self.size()) if p != root], [])

        return self._submit(run, tensors, [], opts)

    def allgather(self, outputs, inputs, opts=None):
        if not inputs[0].is_contiguous():
            raise ValueError("Tensors must be contiguous")
        sends = [(peer, inputs[0]) for peer in range(self.size())]
        return self._routed(sends, list(enumerate(outputs[0])), opts, any_strides=True)

    def all_gather_single_coalesced(self, outputs, inputs, opts=None):
        self._require_parts(outputs, inputs)

        def run(transport, parts, wholes):
            for part, whole in zip(parts, wholes, strict=True):
                sends = [(peer, part) for peer in range(self.size())]
                transport.exchange(sends, list(enumerate(whole.view(self.size(), part.numel()))))

        return self._submit(run, inputs, outputs, opts)

    def all_gather_single(self, output, input, opts=None):
        return self.all_gather_single_coalesced([output], [input], opts)

    def gather(self, outputs, inputs, opts):
        receives = list(enumerate(outputs[0])) if outputs else []
        return self._routed([(opts.rootRank, inputs[0])], receives, opts)

    def scatter(self, outputs, inputs, opts):
        sends = list(enumerate(inputs[0])) if inputs else []
        return self._routed(sends, [(opts.rootRank, outputs[0])], opts)

    def alltoall(self, outputs, inputs, opts=None):
        return self._routed(list(enumerate(inputs)), list(enumerate(outputs)), opts)

    def all_to_all_single(self, output, input, output_sizes, input_sizes, opts=None):
        if not (output.is_contiguous() and input.is_contiguous()):
            raise ValueError("Tensors must be contiguous")
        outputs, inputs = self._split(output, output_sizes), self._split(input, input_sizes)
        return self.alltoall(outputs, inputs, opts)

    allreduce_coalesced = allreduce
    # The names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = (
        all_gather_single,
        all_gather_single_coalesced,
    )
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _routed(self, sends, receives, opts, any_strides=False):
        """A collective that only moves tensors. Both lists hold `(peer, tensor)`."""

        def run(transport, reads, writes):
            transport.exchange(readdressed(sends, reads), readdressed(receives, writes))

        reads, writes = ([tensor for _, tensor in messages] for messages in (sends, receives))
        return self._submit(run, reads, writes, opts, any_strides=any_strides)

    def _split(self, tensor, sizes):
        sizes = [int(size) for size in sizes] or [len(tensor) // self.size()] * self.size()
        return tensor.detach().split(sizes)

    def _require_parts(self, wholes, parts):
        for whole, part in zip(wholes, parts, strict=True):
            if whole.dtype != part.dtype:
                raise TypeError("output tensor must have the same type as input tensor")
            if whole.numel() != part.numel() * self.size():
                raise ValueError("one tensor's size must be world_size times the other's")


def readdressed(messages, tensors):
    return [(peer, tensor) for (peer, _), tensor in zip(messages, tensors, strict=True)]


def _reduce_op(opts):
    op = (opts or dist.AllreduceOptions()).reduceOp
    if op in (dist.ReduceOp.BAND, dist.ReduceOp.BOR, dist.ReduceOp.BXOR):
        raise ValueError("Cannot use a bitwise ReduceOp with NCCL")
    return op
