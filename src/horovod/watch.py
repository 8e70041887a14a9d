"""`import horovod.watch` gives a torch.distributed script Roundel's diagnosis under any launcher.

Every rank must import it. Under horovodrun it is not needed.
"""

from horovod import _watch
from horovod._watch import groups as _groups

__all__: list[str] = []

if _watch.is_on():
    _watch.install()
    _groups.watch_under_any_launcher()
