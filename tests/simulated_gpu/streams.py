"""`torch.cuda`'s streams and events. A device does all its work in order, on whichever stream."""

import contextlib
import time

import torch

from tests.simulated_gpu.compiled import native
from tests.simulated_gpu.records import note_wait


def index_of(device):
    return torch.cuda._get_device_index(device, optional=True)


def wait_for_device(index, reason):
    native().make_context(index)
    native().advance_to(index, native().record_event())
    note_wait(reason)


class Stream(contextlib.nullcontext):
    cuda_stream = stream_id = 0

    def __init__(self, device=None, priority=0):
        super().__init__(self)
        self.device_index, self.priority = index_of(device), priority
        self.device = torch.device("cuda", self.device_index)

    def __eq__(self, other):
        return isinstance(other, Stream) and other.device == self.device

    def __hash__(self):
        return hash(self.device)

    @staticmethod
    def priority_range():
        return 0, -5

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        self.synchronize()
        return True

    def synchronize(self):
        wait_for_device(self.device_index, "synchronize")


class Event:
    """The device is always behind, so it reaches an event only when the host waits."""

    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._device_index, self._number, self._time, self._was_polled = 0, 0, None, False

    def record(self, stream=None):
        self._device_index, self._was_polled = (stream or Stream()).device_index, False
        self._number, self._time = native().record_event(), time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        if self._was_polled:  # to ask again is to wait
            self.synchronize()
        self._was_polled = True
        return native().has_reached(self._device_index, self._number)

    def synchronize(self):
        if not native().has_reached(self._device_index, self._number):
            native().advance_to(self._device_index, self._number)
            note_wait("synchronize")

    def elapsed_time(self, end):
        return (end._time - self._time) * 1000
