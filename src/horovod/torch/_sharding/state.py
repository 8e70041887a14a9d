"""Which rows of an optimizer's state this rank holds: partitioning them, consolidating them, and loading them."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from horovod._control import name_ranks
from horovod._core import Communicator, Key, Operation, ProcessSet, engine_if_member, engine_of, hash_repr, order_for
from horovod._errors import ArgumentError, MismatchError
from horovod._torch_private import map_leaves
from horovod.torch._optimizer import load_exactly, parameter_keys, without_parameter_state
from horovod.torch._sharding import claims, pieces
from horovod.torch._sharding.assignment import Assignment, ParameterInfo, Rows, assign
from horovod.torch._sharding.commits import CommittedShards
from horovod.torch._sharding.eligibility import ELEMENTWISE, is_known, nature_of
from horovod.torch._sharding.operations import ShardCollective, WeightBroadcast
from horovod.torch._sharding.pieces import HeldPieces, StateEntry
from horovod.torch._sharding.shared_memory import SharedMemoryFinder

# The purposes of a collective, in the words of an error.
_PARTITION = "step()"
_CHECK = "the check after step()"
_CONSOLIDATE = "consolidate_state_dict()"
_CONSOLIDATE_EVERYWHERE = "a reset"
_REPLICATE = "commit()"
_by_name: weakref.WeakValueDictionary[tuple[ProcessSet, Hashable], ShardedState] = weakref.WeakValueDictionary()


def all_rows(parameter: torch.Tensor) -> Rows:
    return 0, max(1, len(parameter)) if parameter.ndim else 1


def shadow_while_joined(process_set: ProcessSet, key: Key, spec: Any) -> Operation | None:
    """A joined rank's part in a collective of sharding, or None if the key is not of one."""
    if key[0] == ShardCollective.kind:
        if (shards := _by_name.get((process_set, key[1]))) is None:
            raise MismatchError("A rank freed a sharded optimizer that others still use. Keep it until join() returns.")
        return shards.collective(spec)
    return WeightBroadcast([], spec) if key[0] == WeightBroadcast.kind else None


def partial_load_error(loaded_ranks: list[int]) -> MismatchError:
    return MismatchError(
        f"No step was taken, because the sharded optimizer's state was loaded only on {name_ranks(loaded_ranks)}, and "
        "the other ranks' shares would not belong to it. Call load_state_dict() on every rank, or follow it with "
        "hvd.broadcast_optimizer_state()."
    )


class ShardedState:
    """This rank's shard of one optimizer's state. Hooks let it take part in state_dict() and load_state_dict()."""

    def __init__(self, optimizer: Any, process_set: ProcessSet, shard_state: bool | str) -> None:
        self._is_elementwise = nature_of(optimizer, shard_state) == ELEMENTWISE
        # Where only the user's word says how it works, its state is checked after the first step and before it moves.
        self._is_claimed = not is_known(optimizer._undistributed)
        self._checks_shapes = self._is_elementwise and self._is_claimed
        self.awaits_check = self._is_claimed
        self._shared_memory = SharedMemoryFinder()
        self._optimizer: Any = weakref.ref(optimizer)
        self._process_set = process_set
        self._hooks = [
            optimizer.register_state_dict_post_hook(self._on_state_dict),
            optimizer.register_load_state_dict_pre_hook(self._on_load_state_dict),
        ]
        self._is_raw = False
        self.assignment: Assignment = {}
        # These are the engine, the ranks, the shapes and the shared memory of the last partitioning.
        self._partitioned_for: tuple[Any, ...] | None = None
        # The rows that optimizer.state has of each parameter, or None for none. One that is not listed is whole.
        self.held: dict[str, Rows | None] = {}
        self._whole: dict[str, StateEntry] | None = None  # a consolidated or loaded state, until the next step
        self.is_newly_loaded = False  # by the script, with no step, broadcast or partitioning since
        self._version = 0  # changes with the state, and is the same on all ranks that hold any
        self.commits = CommittedShards()
        # This is the version of a commit, whose pieces are to be partitioned in place of the live state.
        self.restored_version: int | None = None

    def set_parameters(self, groups: list[dict[str, torch.Tensor]], first_number: int) -> None:
        self._groups, self._name = groups, f"from parameter {first_number}"
        self._parameters = {name: parameter for group in groups for name, parameter in group.items()}
        _by_name[self._process_set, self._name] = self

    def is_untouched(self) -> bool:
        """Whether the optimizer still has its own whole state, as before the first partitioning."""
        return not self.held and self.restored_version is None

    def is_whole(self) -> bool:
        """Whether this rank has all of the state, in the optimizer or beside it."""
        if self.restored_version is not None:
            return False
        named = self._parameters if self._whole is None else {}
        return all(self.held.get(name, all_rows(parameter)) == all_rows(parameter) for name, parameter in named.items())

    def unshard(self) -> None:
        """Give the optimizer its whole state back for good. It raises if this rank lacks any."""
        whole = self._optimizer().state_dict()
        for hook in self._hooks:
            hook.remove()
        if not self.is_untouched():
            load_exactly(self._optimizer(), whole)

    # Collectives.

    def begin_step(self, active_ranks: list[int]) -> None:
        if self._partitioned_for != self._circumstances(active_ranks) or self.restored_version is not None:
            self.partition()
        self._whole, self._version, self.is_newly_loaded = None, self._version + 1, False

    def check_claim(self) -> None:
        self._run(_CHECK)
        self.awaits_check = False

    def partition(self) -> None:
        self._run(_PARTITION)

    def consolidate(self, everywhere: bool = False) -> None:
        self._run(_CONSOLIDATE_EVERYWHERE if everywhere else _CONSOLIDATE)

    def replicate(self) -> None:
        self._run(_REPLICATE)

    def _circumstances(self, ranks: list[int]) -> tuple[Any, ...]:
        return (
            engine_if_member(self._process_set),
            ranks,
            {name: parameter.shape for name, parameter in self._parameters.items()},
            self._shared_memory.leaders(self._parameters),
        )

    def _run(self, purpose: str) -> None:
        if self._process_set.included():
            operation = self.collective((purpose, hash_repr(sorted(self._circumstances([])[2].items()))))
            operation.order = order_for(self._parameters.values)
            engine_of(self._process_set).run(operation)

    def collective(self, spec: Any) -> Operation:
        return ShardCollective(self._name, spec, self._execute)

    def _execute(self, communicator: Communicator, ranks: list[int], spec: Any) -> None:
        if self._checks_shapes:
            self._refuse_uncuttable(communicator)
        purpose = spec[0]
        if self._is_claimed and purpose != _PARTITION:
            self._refuse_unlike_settings(communicator, ranks)
        if purpose == _PARTITION:
            self._partition(communicator, ranks)
        elif purpose == _REPLICATE:
            self._version = self.commits.replicate(communicator, self._held_pieces(), self._version, self.is_whole())
        elif purpose == _CHECK:
            self.awaits_check = False  # This is set here, so that a rank in join() sets it too.
        else:
            receivers = [0] if purpose == _CONSOLIDATE else range(communicator.size)
            wanted = {
                name: dict.fromkeys(receivers, all_rows(parameter)) for name, parameter in self._parameters.items()
            }
            received = pieces.exchange(communicator, self._held_pieces(), wanted)
            whole = {name: map_leaves(_copy_to_cpu, state) for name, state in received}
            self._whole = whole if communicator.rank in receivers else self._whole

    def _refuse_unlike_settings(self, communicator: Communicator, ranks: list[int]) -> None:
        digests = communicator.allgather_object(claims.digest_of(self.settings()))
        if len({digests[rank] for rank in ranks}) > 1:
            raise MismatchError(claims.SHARED_STATE_DIFFERS)

    def _refuse_uncuttable(self, communicator: Communicator) -> None:
        misfits = []
        for (name, rows), piece in self._held_pieces().items():
            parameter = self._parameters[name]
            shape = parameter.shape if rows == all_rows(parameter) else [rows[1] - rows[0], *parameter.shape[1:]]
            if not isinstance(piece, bytes) and not claims.can_be_cut(piece, shape):
                misfits.append(name)
        for names in communicator.allgather_object(misfits):
            if names:
                raise MismatchError(claims.not_elementwise(names[0]))

    def _refuse_partial_load(self, are_fresh: dict[int, bool | None]) -> None:
        """This also finds a state that was loaded before it was sharded. None marks a rank that has only a part."""
        if {True, False} <= set(are_fresh.values()):
            job_ranks = engine_of(self._process_set).ranks
            raise partial_load_error([job_ranks[rank] for rank, is_fresh in are_fresh.items() if is_fresh is False])

    def _assign(self, ranks: list[int]) -> Assignment:
        leaders = self._shared_memory.leaders(self._parameters)

        def describe(name: str, parameter: torch.Tensor) -> ParameterInfo:
            rows, can_split = all_rows(parameter)[1], self._is_elementwise and parameter.is_contiguous()
            row_length = parameter.numel() // rows
            return ParameterInfo(name, rows, row_length, parameter.requires_grad, can_split, leaders.get(name))

        return assign([[describe(*item) for item in group.items()] for group in self._groups], ranks)

    def _partition(self, communicator: Communicator, ranks: list[int]) -> None:
        # Ranks may differ in what is frozen or contiguous, so one rank's assignment counts for all.
        proposal = self._assign(ranks) if communicator.rank == ranks[0] else None
        held_pieces = self._held_pieces()
        is_fresh = all(map(pieces.is_empty, held_pieces.values())) if self.is_whole() else None
        answers = communicator.allgather_object((proposal, self._version, is_fresh))
        proposals, versions, are_fresh = zip(*answers, strict=True)
        self._refuse_partial_load({rank: are_fresh[rank] for rank in ranks})
        # All ranks must agree on this, and one may have joined or arrived since the last check.
        self.awaits_check = self._is_claimed
        assignment, optimizer = proposals[ranks[0]], self._optimizer()
        own = dict(pieces.exchange(communicator, held_pieces, assignment))
        with self.raw():  # The optimizer's own load_state_dict() knows on which device each value belongs.
            saved = optimizer.state_dict()
            load_exactly(optimizer, self._with_state(saved, own))
        self.held = {name: owners.get(communicator.rank) for name, owners in assignment.items()}
        self.assignment, self._partitioned_for = assignment, self._circumstances(ranks)
        self._version, self.is_newly_loaded = max(versions) + 1, False
        if self.restored_version is not None or communicator.rank not in ranks:
            self._whole = self.restored_version = None

    def _held_pieces(self) -> HeldPieces:
        """The pieces of the present state that this rank has."""
        if self.restored_version is not None:
            return self.commits.pieces_of(self.restored_version)
        state, held_pieces = self._optimizer().state, {}
        for name, parameter in self._parameters.items():
            if self._whole is not None and name in self._whole:
                held_pieces[name, all_rows(parameter)] = self._whole[name]
            elif rows := self.held.get(name, all_rows(parameter)):
                piece = state.get(parameter, {})  # an empty one is right for all rows, even after a resize
                held_pieces[name, all_rows(parameter) if pieces.is_empty(piece) else rows] = piece
        return held_pieces

    # state_dict() and load_state_dict().

    @contextlib.contextmanager
    def raw(self) -> Iterator[None]:
        """Let state_dict() and load_state_dict() give and take this rank's share as it is."""
        was_raw, self._is_raw = self._is_raw, True
        try:
            yield
        finally:
            self._is_raw = was_raw

    def settings(self) -> dict[str, Any]:
        """The optimizer's state_dict() without the state that is sharded."""
        with self.raw():
            return without_parameter_state(self._optimizer().state_dict())

    def load_settings(self, settings: dict[str, Any]) -> None:
        with self.raw():
            present = self._optimizer().state_dict()
            own = {key: present["state"][key] for key in parameter_keys(present) if key in present["state"]}
            load_exactly(self._optimizer(), settings | {"state": settings["state"] | own})

    def save_commit(self) -> int:
        """Keep a copy of this rank's share, and return the version by which to restore it."""
        self.commits.save(self._held_pieces(), self._version)
        return self._version

    def share_of_commit(
        self, saved: dict[str, Any], version: int | None, with_copies: bool
    ) -> list[tuple[Any, Rows, StateEntry]]:
        """This rank's pieces for merge_shards(). A commit with no `version` has the whole state in `saved`."""
        keys = dict(zip(self._parameters, parameter_keys(saved), strict=False))
        if version is None:
            return [(key, all_rows(self._parameters[name]), saved["state"].get(key, {})) for name, key in keys.items()]
        held = self.commits.pieces_of(version) if with_copies else self.commits.own(version)
        return [(keys[name], rows, pieces.opened(piece)) for (name, rows), piece in held.items()]

    def _with_state(self, saved: dict[str, Any], states: dict[str, StateEntry]) -> dict[str, Any]:
        pairs = zip(parameter_keys(saved), self._parameters, strict=True)
        entries = {key: states[name] for key, name in pairs if not pieces.is_empty(states.get(name, {}))}
        return saved | {"state": without_parameter_state(saved)["state"] | entries}

    def _on_state_dict(self, _: Any, saved: dict[str, Any]) -> dict[str, Any]:
        if not self._is_raw and not self.is_whole():
            raise RuntimeError(
                "This rank has only its share of a sharded optimizer's state. Call optimizer.consolidate_state_dict() "
                "on every rank after the last step, and then take the state_dict() on rank 0."
            )
        return saved if self._is_raw or self._whole is None else self._with_state(saved, self._whole)

    def _on_load_state_dict(self, _: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """Return the part to load. The whole is kept until the next step, for a broadcast or another partitioning."""
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        if self._is_raw or sizes != list(map(len, self._groups)):  # the optimizer is about to refuse other sizes
            return saved
        engine = engine_if_member(self._process_set)
        self._version, self.restored_version = self._version + 1, None
        if engine is None or len(engine.ranks) == 1:
            self.held, self._whole, self._partitioned_for = {}, None, None
            return saved
        self.is_newly_loaded = True
        pairs = zip(parameter_keys(saved), self._parameters, strict=True)
        self._whole = whole = {name: saved["state"].get(key, {}) for key, name in pairs}
        for name, entry in whole.items():
            if self._checks_shapes and not claims.can_be_cut(entry, self._parameters[name].shape):
                raise ArgumentError(claims.not_elementwise(name))
        earlier = self._partitioned_for
        is_dealt = earlier is not None and earlier == self._circumstances(earlier[1])
        assignment = self.assignment if is_dealt else self._assign(list(range(len(engine.ranks))))
        self.held = {name: owners.get(engine.communicator.rank) for name, owners in assignment.items()}
        own = {name: rows for name, rows in self.held.items() if rows}
        return self._with_state(saved, {n: pieces.cut(whole[n], all_rows(self._parameters[n]), own[n]) for n in own})


def _copy_to_cpu(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else copy.deepcopy(value)
