"""Being ready, at every moment of one call of train() or fit(), to write a checkpoint of the last finished step.

[Note: Ready to recover]
Every rank has the weights and the optimizer's tensors, and they stay as they are from one update to the next. So they
are never copied. At the end of each step a rank takes a snapshot of the small rest, such as counters and schedulers,
and the ranks exchange their records: random state, buffers and place in the data. A survivor writes the snapshot, the
records and its present weights. The resumed job repeats what followed the step, such as an evaluation.

A rank may die after the gradients are averaged, and before the step ends. The others would then have new weights, and
only its old record. So the records are also exchanged just before the update, and no rank updates without them. They
serve for the end of the step too, unless an optimizer or a hook has been seen to change a record in between.

Where the weights are not those of the snapshot, nothing is written, and the job goes back to its last checkpoint.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from horovod import _checkpoint_catalog as catalog
from horovod._control import name_ranks
from horovod._core import accelerator, engine_of, global_process_set, lifecycle, rank, session, size
from horovod._elastic.checkpoints import SaveRequests, StoredPart
from horovod._errors import ArgumentError
from horovod._trainers.buffers import Buffers
from horovod._trainers.framework import Framework
from horovod._trainers.loaders import has_known_order
from horovod._trainers.place import DataPlace, limits_of
from horovod._trainers.records import Pieces, Record, Records, random_pieces, restore_random
from horovod._trainers.settings import NEW_RUN, optimizer_settings
from horovod._trainers.staging import PART_VERSION
from horovod._trainers.start import Start
from horovod._trainers.values import Sample, frozen, is_plain, pack
from horovod._trainers.writer import Snapshot, Writer

_log = logging.getLogger(__name__)
_SPARE_BYTES = 2**28


class Recovery:
    """See [Note: Ready to recover]. Making one is a collective, and so are the methods that the loop calls."""

    def __init__(self, root: Path, framework: Framework, scripts_checkpoint: Any) -> None:
        lifecycle.init()
        session.Session.has_checkpointer = True
        self._framework, self._settings = framework, session.current().settings
        self.start, self.place = Start(root, framework, scripts_checkpoint), DataPlace()
        self.saved: dict[str, Any] = {}  # Roundel's part of the checkpoint, until the loop is back at its place
        self.start.on_every_rank(self._read_saved)
        self._requests, self._records = SaveRequests(self._write_alone), Records()
        self._update = contextlib.ExitStack()  # It postpones signal handlers from an update to the end of its step.
        self._last: Snapshot | None = None
        self._snapshots, self._signalled_at = 0, -2
        self._is_updating = False
        self._updates_change_records: bool = self.saved.get("updates_change_records", False)
        self._initial_settings: dict[str, Any] | None = None
        self._loaded_weights: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._watched_weights = Sample([])

    def _read_saved(self) -> None:
        if self.start.source is not None:
            part = StoredPart(self.start.source.path, 0)
            if part.encoded["version"] > PART_VERSION:
                raise ArgumentError(f"{self.start.source.path} is from a later Roundel. Upgrade to resume it.")
            self.saved = part.decode(part.encoded)

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """However the loop ends, its last finished step is on the disk afterwards, if that can be."""
        with self._requests.listening(), self._update:
            try:
                yield
            except BaseException:
                try:
                    self._write_alone()
                finally:  # A second signal can raise before the first call has shielded itself.
                    self._write_alone()
                raise
            finally:
                _allow_aborts(False)

    # The start.

    def note_initial_settings(self) -> None:
        """Call this once the optimizers exist, and before a checkpoint is loaded into them."""
        if self._initial_settings is None:
            self._initial_settings = optimizer_settings(self._framework)

    def begin(self, loaders: Sequence[Any]) -> None:
        """The trainer is set up, and the framework has loaded its checkpoint."""
        framework = self._framework
        self.note_initial_settings()
        self.start.settle(framework.settings() | (self._initial_settings or {}))
        self._buffers, self._is_sharded = Buffers(framework.model()), framework.is_sharded()
        self._writer = Writer(self.start, framework, self._buffers)
        self._due_at = time.monotonic() + self._settings.checkpoint_seconds
        _allow_aborts(not self._is_sharded)
        if self._is_sharded:  # Only the end of a step can be written, so a signal waits longer for one.
            self._requests.wait_seconds = min(self._settings.grace_seconds, threading.TIMEOUT_MAX)
        if rank() == 0:
            for limit in (*limits_of(loaders), *self._other_limits()):
                _log.warning("WARNING: this job may not resume exactly: %s", limit)
            if self._is_sharded:
                _log.warning("the state is sharded, so the loss of a rank takes this job back to its last checkpoint")
        if self.saved and not self._is_sharded:  # The hooks for the start of training and of the epoch run once more.
            self._keep_loaded_weights(list(framework.model().parameters()))

    def _keep_loaded_weights(self, weights: list[torch.nn.Parameter]) -> None:
        """A frozen teacher is copied like the trained weights. A far larger frozen base is only watched."""
        trained = [weight for weight in weights if weight.requires_grad]
        frozen_weights = [weight for weight in weights if not weight.requires_grad]
        trained_bytes, frozen_bytes = (sum(weight.nbytes for weight in part) for part in (trained, frozen_weights))
        if frozen_bytes > 2 * trained_bytes + _SPARE_BYTES or not all(map(is_plain, frozen_weights)):
            weights, self._watched_weights = trained, Sample(frozen_weights)
        self._loaded_weights = [(weight, weight.detach().to("cpu", copy=True)) for weight in weights]

    def _other_limits(self) -> Iterator[str]:
        if size() < 3 or not isinstance(self._framework.wrapped_model(), torch.nn.parallel.DistributedDataParallel):
            return
        is_on_cpu = all(weight.is_cpu for weight in self._framework.model().parameters())
        shares_memory = engine_of(global_process_set).communicator.is_one_host
        if not (is_on_cpu and dist.get_backend() == "roundel" and shares_memory):
            yield "DDP has other buckets in its first step, which can change the last bits of a sum over 3 ranks"

    @property
    def resumes_inside_epoch(self) -> bool:
        return bool(self.saved) and not self.saved["is_epoch_end"]

    @property
    def saved_batches(self) -> int:
        return int(self._own_saved["data/place"][0])

    @property
    def _own_saved(self) -> Record:
        return dict(self.saved["records"][rank()])

    def before_epoch(self) -> None:
        """Call this before the hooks for the start of an epoch, so that they draw the same numbers each time."""
        if self.resumes_inside_epoch:
            restore_random(self._own_saved, "data/epoch")
        self.place.note_epoch_start()

    def return_to_epoch_end(self, loaders: Sequence[Any]) -> None:
        self.place.return_to_epoch_end(self._own_saved, loaders)
        self._restore()

    def return_to_step(self, loaders: Sequence[Any], begin_pass: Callable[[], Callable[[], Any]]) -> None:
        is_same = self.place.return_to(self._own_saved, loaders, begin_pass)
        if others := [number for number, answer in enumerate(self.start.on_every_rank(lambda: is_same)) if not answer]:
            fact = f"The batches of {name_ranks(others)} are not those that the job had before its checkpoint"
            if not has_known_order(loaders) and self._settings.changed_settings != "new":
                raise ArgumentError(
                    f"{fact}, so rows could be repeated or skipped. Make the data give the same rows in the same order "
                    f"at each start, or pass --changed-settings new to go on in spite of that. {NEW_RUN}"
                )
            if rank() == 0:
                _log.warning(
                    "WARNING: %s. The data has changed, or has a generator of its own, so the resume is not exact",
                    fact,
                )
        self._restore()

    def _restore(self) -> None:
        record, saved = self._own_saved, self.saved
        self.saved = {}
        if self._watched_weights.has_changed():
            raise ArgumentError(
                "A hook for the start of training or of an epoch has changed frozen weights that are too large to keep "
                f"a copy of, so the job cannot resume exactly. Make that change in an epoch's first step. {NEW_RUN}"
            )
        with torch.no_grad():
            while self._loaded_weights:
                weight, loaded = self._loaded_weights.pop()
                weight.copy_(loaded)
        self._framework.restore(saved["loop"], record["trainer"], saved["may_stop"])
        self._buffers.restore(record)
        restore_random(record, "random")

    # Each step.

    def before_update(self) -> None:
        """The gradients are averaged, and the optimizer is about to use them."""
        if self._is_sharded:
            return
        _wait_for_device()  # The average may still be under way there, and would be garbage if a rank were lost.
        self._update.enter_context(self._requests.postponing_handlers())
        self._exchange(self._own_pieces(), None, "the records before an update")
        self._is_updating = True

    def after_step(self) -> None:
        """The step's hooks have run, and its evaluation, if it has one, has not."""
        self._take_snapshot(is_epoch_end=False)

    def after_epoch(self) -> None:
        self.place.note_epoch_end()
        self._take_snapshot(is_epoch_end=True)

    def _own_pieces(self) -> Pieces:
        own = {"trainer": pack(self._framework.own_state())}
        return own | random_pieces("random") | self._buffers.pieces() | self.place.pieces()

    def _exchange(self, own: Pieces, vote: Any, name: str) -> tuple[list[Any], bool]:
        self._requests.is_waiting_for_ranks = True
        try:
            return self._records.exchange(own, vote, name)
        finally:
            self._requests.is_waiting_for_ranks = False

    def _take_snapshot(self, is_epoch_end: bool) -> None:
        with self._update, self._requests.postponing_handlers():
            self._snapshots += 1
            watched: list[torch.Tensor] = [] if self._is_sharded else list(self._framework.model().parameters())
            loop, own = frozen(self._framework.loop_state(), watched), self._own_pieces()
            label, step = (self.start.sync, self._snapshots), self._framework.step()
            snapshot = Snapshot(label, step, is_epoch_end, loop, self._records.by_rank, Sample(watched))
            was_updating, is_asked = self._is_updating, self._requests.is_pending
            if was_updating and not (is_epoch_end or self._updates_change_records or self._records.is_news(own)):
                self._last, self._is_updating = snapshot, False  # This stands if the exchange fails.
            votes, is_news = self._exchange(own, (is_asked, time.monotonic() >= self._due_at), "the records of a step")
            self._updates_change_records |= was_updating and is_news
            if any(asked for asked, _ in votes):
                self._signalled_at = self._snapshots
            snapshot.records, snapshot.may_stop = self._records.by_rank, self._snapshots > self._signalled_at + 1
            self._last, self._is_updating = snapshot, False
            if any(map(any, votes)) and (fault := self._write_together(snapshot)) and rank() == 0:
                self._warn_of(fault)
            if is_asked:
                self._requests.fulfil()
                self._requests.exit_if_asked()

    # Writing.

    def finish(self) -> None:
        """The loop has ended. Call this before the hooks for the end of training, which may replace the weights."""
        source = self.start.source
        if source is not None and self.start.is_other_commands_result(self._framework.step()):
            self._last = None
            raise ArgumentError(
                f"This job finished without training, so its result would be that of `{source.record['command']}`, "
                f"which wrote {source.path}. For a new experiment, pass --start-afresh or another --checkpoint-dir. "
                "To use that result, name it with --resume-from."
            )
        if any(self.start.on_every_rank(lambda: self._last is not None and self._why_stale(self._last) is not None)):
            self.after_epoch()
        with self._requests.postponing_handlers():
            last = self._last
            if last is not None and not last.is_written and (fault := self._write_together(last)):
                self._last = None
                raise RuntimeError(
                    f"The last step could not be written to {self.start.folder.path}: {fault}. Remove that cause, and "
                    "run the job again to resume from the checkpoint before."
                )
            self._last = None
            is_own_source = source is not None and source.path.parent == self.start.folder.path
            label = last.label if last else catalog.label_of(source.path) if source and is_own_source else None
            if label is not None and rank() == 0 and (last is None or last.may_stop):
                self.start.folder.mark_finished(label, 0)
            elif last is None and source is None and rank() == 0:
                _log.warning("WARNING: --checkpoint-dir kept nothing, because the trainer made no step")

    def _facts(self) -> dict[str, Any]:
        return {"updates_change_records": self._updates_change_records}

    def _write_together(self, snapshot: Snapshot) -> str | None:
        fault = self._writer.write_together(snapshot, self._facts())
        snapshot.is_written, self._due_at = fault is None, time.monotonic() + self._settings.checkpoint_seconds
        return fault

    def _why_stale(self, snapshot: Snapshot) -> str | None:
        if self._is_updating:
            return "the job stopped between an update and the end of its step, whose hooks it cannot stand in for"
        return "a hook has changed the weights since that step" if snapshot.sample.has_changed() else None

    def _write_alone(self) -> None:
        with self._requests.postponing_handlers():
            snapshot, self._last = self._last, None
            if snapshot is None or snapshot.is_written:
                self._last = snapshot
                return
            try:
                reason = "no rank has all of the sharded state" if self._is_sharded else self._why_stale(snapshot)
                if reason is not None:
                    self._due_at = 0.0  # The job may go on, as it does after SIGUSR1.
                    _log.warning(
                        "WARNING: rank %d cannot write step %d, because %s. A restart goes back to the last checkpoint",
                        *(rank(), snapshot.step, reason),
                    )
                elif path := self._writer.write_alone(snapshot, self._facts()):
                    _log.warning("rank %d wrote step %d to %s", rank(), snapshot.step, path)
                if reason is None:
                    self._last = snapshot
                    self._due_at = time.monotonic() + self._settings.checkpoint_seconds
            except Exception as error:
                self._warn_of(f"{type(error).__name__}: {error}")

    def _warn_of(self, fault: str) -> None:
        path = self.start.folder.path
        _log.warning("WARNING: no checkpoint was written to %s, and the one before stands: %s", path, fault)


def _allow_aborts(is_allowed: bool) -> None:
    """A survivor may be waiting for a GPU that waits for the lost rank. Only aborting those kernels frees it."""
    if session.is_initialized() and (watchdog := session.current().watchdog):
        watchdog.are_updates_guarded = is_allowed


def _wait_for_device() -> None:
    """It polls, since Python runs no signal handler while the driver waits."""
    if accelerator.is_initialized():
        event = accelerator.current_stream().record_event()
        while not event.query():
            time.sleep(0)
        event.synchronize()
