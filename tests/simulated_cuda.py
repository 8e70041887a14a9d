"""Streams and events that keep CUDA's ordering rules and run nothing, in place of `torch.cuda`."""

import contextlib
import threading

import torch

CPU = torch.device("cpu")


class Event:
    def __init__(self, after):
        self.after = frozenset(after)

    def query(self):
        return not self.after & Cuda.running


class Stream:
    """`after` holds every kernel that must end before this stream's next one starts."""

    def __init__(self, device=CPU, priority=0):
        self.device, self.after = device, set()

    def launch(self, kernel):
        self.after.add(kernel)

    def record_event(self):
        return Event(self.after)

    def wait_event(self, event):
        self.after |= event.after


class Cuda(threading.local):
    Stream = Stream
    running = frozenset()  # the kernels that have not ended
    is_capturing = False

    def __init__(self):
        self.current = Stream()

    def current_stream(self, device=None):
        return self.current

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    def device(self, device):
        return contextlib.nullcontext()

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        return self.is_capturing
