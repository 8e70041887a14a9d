"""Importing this says what to use in place of MXNet."""

raise ImportError(
    "horovod.mxnet is not supported by Roundel, since MXNet is retired. "
    "Use horovod.torch, horovod.tensorflow or horovod.keras instead.",
    name=__name__,
)
