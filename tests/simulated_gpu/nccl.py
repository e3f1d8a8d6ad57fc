"""`ProcessGroupNCCL`, as torch has it before 2.15 and from then on."""

import types
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

from tests.simulated_gpu.collectives import Collectives, readdressed
from tests.simulated_gpu.communicator import Communicator, Watchdog
from tests.simulated_gpu.streams import wait_for_device
from tests.simulated_gpu.transport import MESSAGES

DEFAULT_TIMEOUT = timedelta(minutes=10)
_DTYPES = {
    *(torch.bool, torch.int8, torch.uint8, torch.int32, torch.int64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16),
    *(torch.float32, torch.float64),
}


class _Options:
    """For a build of torch that has no NCCL."""

    def __init__(self, is_high_priority_stream=False):
        self.is_high_priority_stream, self._timeout = is_high_priority_stream, DEFAULT_TIMEOUT
        settings = ("blocking", "cga_cluster_size", "min_ctas", "max_ctas", "net_name")
        self.config = types.SimpleNamespace(**dict.fromkeys(settings))


class Backend(Collectives):
    Options = dist.ProcessGroupNCCL.Options if dist.is_nccl_available() else _Options
    supports_coalescing = True
    supports_splitting = False  # so a new group always connects by itself

    def __init__(self, store, rank, size, options=None):
        self.options = options or self.Options()
        self._store, self._rank, self._size = store, rank, size
        self._watchdog = Watchdog(self.options._timeout)
        self._communicators = {}  # by their ranks
        self._device = None  # that of the first communicator
        self._is_eager = False
        self._batch = None

    def rank(self):
        return self._rank

    def size(self):
        return self._size

    def eager_connect_single_device(self, device):
        self._is_eager = True
        self._communicator(device)

    def get_error(self):
        return ErrorType.TIMEOUT if self._watchdog.has_timed_out else ErrorType.SUCCESS

    def abort(self):
        self._watchdog.stopped.set()
        self._close(abort=True)

    def shutdown(self):
        self._close(abort=False)
        self._watchdog.stopped.set()

    def barrier(self, opts=None):
        if opts and opts.device_ids:
            device = torch.device("cuda", opts.device_ids[0])
        else:
            rank = dist.get_rank() if dist.is_initialized() else self._rank
            device = self._device or torch.device("cuda", rank % torch.cuda.device_count())
        work = self.allreduce([torch.zeros(1, device=device)])
        work.wait()
        wait_for_device(device.index, "barrier")
        return work

    def send(self, tensors, peer, tag=0):
        return self._message([(peer, tensors[0])], [])

    def recv(self, tensors, peer, tag=0):
        return self._message([], [(peer, tensors[0])])

    def _start_coalescing(self):
        self._batch = [], []

    def _end_coalescing(self):
        """One work for the whole batch, and for the collectives before it."""
        (sends, receives), self._batch = self._batch, None
        return self._exchange(sends, receives)

    def _message(self, sends, receives):
        if self._batch is not None:
            self._batch[0].extend(sends)
            self._batch[1].extend(receives)
            return None
        if self._is_eager:
            return self._exchange(sends, receives)
        [(peer, tensor)] = sends + receives
        pair = tuple(sorted({self._rank, peer}))
        within_pair = [(pair.index(peer), tensor)]
        return self._exchange(sends and within_pair, receives and within_pair, pair)

    def _exchange(self, sends, receives, pair=None):
        def exchange(transport, reads, writes):
            transport.exchange(readdressed(sends, reads), readdressed(receives, writes), MESSAGES)

        reads, writes = ([tensor for _, tensor in messages] for messages in (sends, receives))
        return self._submit(exchange, reads, writes, pair=pair)

    def _submit(self, operation, reads, writes, opts=None, *, pair=None, any_strides=False):
        tensors = [*reads, *writes]
        for tensor in tensors:
            _check(tensor, tensors[0].device, needs_density=not any_strides)
        device = tensors[0].device if tensors else self._device
        reads, writes = ([_on_host(tensor) for tensor in each] for each in (reads, writes))
        work = self._communicator(device, pair).submit(
            lambda transport: operation(transport, reads, writes), reads, writes
        )
        if not getattr(opts, "asyncOp", True):
            work.wait()
        return work

    def _communicator(self, device, pair=None):
        """The whole group's, or the one that two ranks have for their lone messages."""
        if self._watchdog.stopped.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted.")
        if self._device not in (None, device):
            raise RuntimeError(
                f"ProcessGroupNCCL is bound to device {self._device} but an operation was issued "
                f"on {device}"
            )
        if pair not in self._communicators:
            rank, size = (pair.index(self._rank), len(pair)) if pair else (self._rank, self._size)
            store = dist.PrefixStore(f"communicator {pair}", self._store)
            self._communicators[pair] = Communicator(store, rank, size, device, self._watchdog)
            self._device = device
        return self._communicators[pair]

    def _close(self, abort):
        for communicator in list(self._communicators.values()):
            communicator.close(abort)
        self._communicators.clear()


class LazyBackend(Backend):
    """Before torch 2.15. It connects at its first operation, on that tensor's device."""

    def name(self):
        return "nccl"

    def _set_sequence_number_for_group(self):
        pass

    def _group_start(self):
        pass

    def _group_end(self):
        pass


class EagerBackend(Backend):
    """From torch 2.15. It connects when it is made, and guesses a device if it is given none."""

    def __init__(self, store, rank, size, options=None, device_id=None):
        super().__init__(store, rank, size, options)
        self._is_eager, self._device = True, device_id
        if not getattr(self.options, "lazy_init", False):
            self._communicator(device_id or torch.device("cuda", rank % torch.cuda.device_count()))

    def name(self):
        return "nccl2"


def _on_host(tensor):
    return torch.ops.simulated_gpu.on_host(tensor.detach())


def _check(tensor, device, needs_density):
    if not tensor.is_cuda:
        raise ValueError("Tensors must be CUDA and dense")
    if tensor.device != device:
        raise ValueError(f"Expected tensors on one device, but found {device} and {tensor.device}")
    if needs_density and not tensor.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    if tensor.dtype not in _DTYPES:
        raise TypeError(f"Input tensor data type is not supported for NCCL: {tensor.dtype}")
