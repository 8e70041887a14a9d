import types

import horovod.torch as hvd
from horovod._core.diagnostics.stacks import locate


def frame(path, line, caller=None):
    return types.SimpleNamespace(f_code=types.SimpleNamespace(co_filename=path), f_lineno=line, f_back=caller)


def test_frames_in_any_of_roundels_packages_are_skipped():
    assert locate(frame(hvd.__file__, 3, frame("/somewhere/train.py", 7))) == "/somewhere/train.py:7"
