"""The functions of native/python_api.cpp, for ctypes."""

import ctypes
import functools
import os
from ctypes import POINTER, c_bool, c_char, c_char_p, c_int, c_long, c_size_t, c_void_p

PythonRunner = ctypes.CFUNCTYPE(None, c_long, c_bool)


class Span(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("bytes", c_size_t), ("is_written", c_bool))


class LaunchRecord(ctypes.Structure):
    _fields_ = (
        ("kind", c_char * 32),
        ("count", c_size_t),
        ("peer", c_int),
        ("communicator", c_int),
        ("kernel", c_long),
        ("stream", c_void_p),
        ("priority", c_int),
        ("thread_id", c_int),
    )


# Each function's result, and its arguments.
_SIGNATURES = {
    "simgpu_launch": (None, [c_void_p, c_int, c_char_p, POINTER(Span), c_size_t, PythonRunner, c_long]),
    "simgpu_sleep": (None, [c_void_p, c_int, c_long]),
    "simgpu_is_idle": (c_bool, [c_void_p, c_int]),
    "simgpu_catch_up": (None, [c_void_p, c_int]),
    "simgpu_fail_assertion": (None, []),
    "simgpu_shut_down": (None, []),
    "simgpu_race_count": (c_size_t, []),
    "simgpu_race": (c_char_p, [c_size_t]),
    "simgpu_set_races_expected": (None, [c_bool]),
    "simgpu_launch_count": (c_size_t, []),
    "simgpu_launch_record": (LaunchRecord, [c_size_t]),
    "simgpu_communicator_count": (c_int, []),
    "simgpu_fail_communicator": (None, [c_int]),
}


@functools.cache
def library() -> ctypes.CDLL:
    """The library that run.py has preloaded, which goes by the name of CUDA's driver."""
    if "SIMGPU_FOLDER" not in os.environ:
        raise RuntimeError("This process has no simulated GPUs. Start it with `python tests/simgpu/run.py COMMAND`.")
    loaded = ctypes.CDLL("libcuda.so.1")
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype = result
        function.argtypes = arguments
    return loaded
