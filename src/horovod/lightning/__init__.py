"""Lightning on Roundel: `Trainer(strategy=HorovodStrategy())`, or `strategy="horovod"` once this is imported."""

from horovod.lightning._strategy import HorovodStrategy

__all__ = ["HorovodStrategy"]
