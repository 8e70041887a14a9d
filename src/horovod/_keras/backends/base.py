"""What Roundel needs from an array library, in order to call the engine from its eager code and from its graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from horovod._keras.arrays import Form, HostFunction, to_torch

# From a host function's extra inputs, it reads a slice of the variables. None stands for a source that is no variable.
Sampler = Callable[[list[torch.Tensor], slice], list[torch.Tensor | None]]
Writer = Callable[[int, torch.Tensor], object]  # It overwrites the variable at a position.
Unbundler = Callable[[Sequence[Any]], list[Any]]


class Backend:
    def run(self, function: HostFunction, inputs: Sequence[Any], forms: Sequence[Form]) -> list[Any]:
        """Call `function` now, or whenever the graph that is being traced runs. Calls keep the program's order."""
        raise NotImplementedError

    def bundle(self, tensors: Sequence[Any]) -> tuple[list[Any], Unbundler]:
        """Concatenate tensors where that is quicker. Also return a function that splits results of those shapes."""
        return list(tensors), list

    def convert(self, value: Any) -> Any:
        """Return a value as a dense tensor of this library."""
        raise NotImplementedError

    def cast(self, tensor: Any, dtype: Any) -> Any:
        raise NotImplementedError

    def is_floating(self, tensor: Any) -> bool:
        raise NotImplementedError

    def zeros_like(self, variable: Any) -> Any:
        raise NotImplementedError

    def is_tracing(self, tensors: Sequence[Any]) -> bool:
        return False

    def is_sparse(self, gradient: Any) -> bool:
        """Whether it is a tf.IndexedSlices."""
        return False

    def cond(self, flag: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return if_true() if flag else if_false()

    def key(self, variable: Any) -> int:
        return id(variable)

    def sampler(self, variables: Sequence[Any]) -> tuple[list[Any], Sampler]:
        """Return extra inputs for a host function, and a function that turns them into samples of the variables."""
        return [], lambda _, sample_slice: [
            None if variable is None else to_torch(variable) for variable in variables[sample_slice]
        ]

    def writer(self, variables: Sequence[Any]) -> Writer | None:
        """Return how a host function can overwrite one of the variables, or None if it cannot."""
        return None

    def outside_graph(self, function: Callable[[], None]) -> None:
        function()

    def unconverted(self, function: Any) -> Any:
        """Keep AutoGraph from rewriting a function."""
        return function

    def settle(self) -> None:
        """Wait for the collectives of steps that have been dispatched, so that the next one comes after them."""

    def recover(self) -> None:
        """Forget a step that failed."""
