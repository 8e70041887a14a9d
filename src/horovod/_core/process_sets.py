"""The old home of a name that users' pickles refer to. Nothing in Roundel imports this module.

[Note: Pickled names]
A pickle names the module of each class and function that it needs. Earlier versions wrote two private names, which
must therefore stay importable: `_registered_set` here, and `ReduceOp` in `horovod._core.transport.arithmetic`.

New pickles name only public modules, because those objects have their `__module__` set to a module of
`horovod.common`. cloudpickle copies a class by value unless its module is already imported, so each framework's API
imports those modules.
"""

from horovod._core.runtime import find_process_set as _registered_set  # noqa: F401
