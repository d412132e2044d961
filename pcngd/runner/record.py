"""The life of a run in its folder: beginning or resuming, checkpoints, measurements, the end."""

import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pcngd.errors import BadInput, Interrupted, RunFailed, is_out_of_memory, say
from pcngd.machine import explain_lack_of_memory, explain_lost_process, threads_for
from pcngd.measures.measurer import Measurer
from pcngd.runner.config import check_that_processes_agree
from pcngd.runner.dashboards import Dashboards
from pcngd.runner.progress import Progress, closing_table
from pcngd.runner.provenance import StateWatch, check_unedited
from pcngd.runner.settings import Settings
from pcngd.store import files
from pcngd.store.folder import RunFolder, Stored
from pcngd.store.measures import Row, best_row, measurements_since_best

# A GPU is asked whether the run has diverged only this often, since the host must wait for the answer.
STEPS_BETWEEN_CHECKS = 100
MOST_SCORES_KEPT = 2**20  # of validation, with more than two classes


class RunRecord:
    """The checkpoint is written before each measurement, so the measurements never run ahead of it."""

    def __init__(
        self, settings: Settings, measurer: Measurer, folder: RunFolder, config: dict[str, Any], rows: list[Row]
    ) -> None:
        self.settings = settings
        self.options = settings.run
        self.folder = folder
        self.config = config
        self.rows = rows
        self.measurer = measurer
        self.trainer = measurer.trainer
        self.machine = measurer.trainer.machine
        self.writes = self.machine.rank == 0
        self.dashboards = Dashboards(settings, folder.path, config)
        self.trainer.algorithm_states()  # refuses a state that cannot be saved, before any folder is made
        self._state_watch = StateWatch(settings, self.trainer.algorithms)
        self.has_work = False
        self.seconds = 0.0  # spent in steps
        self._signal: int | None = None
        self._saved_step = -1
        self._measuring = False

    @contextmanager
    def open(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.folder.release)
            stack.enter_context(explain_lost_process(self.settings.machine.process_timeout))
            check_that_processes_agree(self.config, self.settings, self.machine)
            stored = self.machine.broadcast(self._claim)
            self.rows[:] = stored.rows
            self._announce(stored)
            self.has_work = stored.state != files.FINISHED and stored.step <= self.trainer.budget
            if not self.has_work:
                yield
                return
            stack.enter_context(threads_for(self.trainer.work_in_a_step()))
            with explain_lack_of_memory("the checkpoint is whole, so free the device, or resume with --device cpu"):
                self._restore(stored)
            stack.enter_context(self._deferred_signals())
            stack.enter_context(explain_lack_of_memory("lower BS, or --gradient-sample if it happened while measuring"))
            if self.writes:
                self.folder.begin(self.config, self.trainer.step)
                stack.enter_context(self.dashboards.open(self.rows))
            self.progress = Progress(self.trainer.step, self.trainer.budget)
            stack.callback(self.progress.close)
            self._last_checkpoint = self._lap = time.monotonic()
            yield
            self._finish()
        if not self._is_paused():
            self._say_results()

    def _say_results(self) -> None:
        data = self.trainer.data
        say(closing_table(self.rows, data.names, data.counts, Path(self.options.FolderName)))
        for path in data.preprocessing.get("unlabelled", ()):
            words = [sys.executable, "-m", "pcngd", "predict", str(self.folder.path.absolute()), path]
            say(f"Predict the file without labels: {shlex.join(words)}")

    def remaining_steps(self) -> Iterator[int]:
        step = self.trainer.step
        while self.has_work and step < self.trainer.budget and not (self._has_stalled() or self._is_paused()):
            self._between_steps()
            # A caller that skips an update must not loop for ever.
            step = max(step + 1, self.trainer.next_step())
            yield step
            self.progress.advance(self.trainer.step)

    def measure_if_due(self, is_last: bool = False) -> Row | None:
        """The new measurement; None if none is due, or if the folder already holds this step's."""
        step = self.trainer.step
        last_measured = self.rows[-1]["step"] if self.rows else -1
        if not self.has_work or not (is_last or self.measurer.is_due() or step == last_measured):
            return None
        self.checkpoint()
        row = None
        if step > last_measured:
            self._measuring = True
            self._stop_if_asked()
            row = self.measurer.measure(self.rows, self.seconds)
            self._measuring = False
            if any(value is None for value in row["train/loss"]):
                self._diverged(self.trainer.step)
            if self.writes:
                self._keep_if_best(row)
                self.folder.append(row)
                self.dashboards.log(row)
            self.progress.show(row)
        self.measurer.weights.remember(step)
        self._lap = time.monotonic()
        return row

    def _keep_if_best(self, row: Row) -> None:
        """Before the row is written: a run that is killed in between measures this step again."""
        is_best = best_row([*self.rows, row]) is row
        if is_best:
            self.folder.save(files.BEST, self.trainer.plain_weights())
        validation = self.measurer.validation
        if validation is None or validation.log_probabilities is None:
            return
        scores = validation.log_probabilities
        if scores.shape[1] == 2 or scores.numel() <= MOST_SCORES_KEPT:
            kept = self.folder.load_latest(files.VALIDATION) | {"targets": validation.targets, "last": scores}
            if is_best:
                kept["best"] = scores
            self.folder.save(files.VALIDATION, kept)

    def _is_just_measured(self) -> bool:
        return bool(self.rows) and self.rows[-1]["step"] == self.trainer.step < self.trainer.budget

    def _has_stalled(self) -> bool:
        patience = self.options.stop_after
        return patience is not None and self._is_just_measured() and measurements_since_best(self.rows) >= patience

    def _is_paused(self) -> bool:
        share = self.options.pause_at
        has_come_far_enough = share is not None and self.trainer.step >= share * self.trainer.budget
        return has_come_far_enough and self._is_just_measured() and not self._has_stalled()

    def _between_steps(self) -> None:
        if self.machine.device.type == "cpu" or self.trainer.step % STEPS_BETWEEN_CHECKS == 0:
            self._stop_if_diverged()
        self._stop_if_asked()
        is_due = self.writes and time.monotonic() - self._last_checkpoint >= self.options.checkpoint_seconds
        if self.trainer.state_is_spread:  # then every process takes part in a checkpoint
            is_due = self.machine.broadcast(lambda: is_due)
        if is_due:
            self.checkpoint()

    def _stop_if_asked(self) -> None:
        if self._signal is not None:
            self.checkpoint()
            raise Interrupted(
                f"Stopped at step {self.trainer.step}. The same command goes on from there.", self._signal
            )

    def checkpoint(self) -> None:
        if self._saved_step == self.trainer.step:
            return
        self.machine.finish_work()
        self.seconds += time.monotonic() - self._lap
        self._stop_if_diverged()
        if not self.trainer.weights_are_finite():
            self._diverged(self.trainer.step)
        self._state_watch.check()
        state = {
            "seconds": self.seconds,
            "measurements": len(self.rows),
            "measurer": self.measurer.state(),
            **self.trainer.state(),
        }
        if self.writes:
            self.folder.save_checkpoint(self.config, state)
        self._saved_step = self.trainer.step
        self._last_checkpoint = self._lap = time.monotonic()

    def _claim(self) -> Stored:
        self.folder.acquire()
        stored = self.folder.read(self.config)
        old = self.folder.stored_config()
        if old is not None:
            check_unedited(old["definitions"], self.config["definitions"], self.folder.path, self.options.accept_edits)
        return stored

    def _announce(self, stored: Stored) -> None:
        say(f"Run {self.folder.path}, seed {self.options.seed}, on {self.machine.device}")
        if stored.state == files.DIVERGED:
            raise RunFailed(f"this run diverged at step {stored.step}, and would again. Try a lower LR.")
        if stored.state == files.FINISHED:
            say(f"Already finished, at step {stored.step}: skipped. A larger budget continues it.")
        elif stored.step > self.trainer.budget:
            say(f"Already at step {stored.step}, past this budget: skipped. A larger budget continues it.")
        elif stored.step:
            say(f"Resuming at step {stored.step} of {self.trainer.budget}.")

    def _restore(self, stored: Stored) -> None:
        if stored.checkpoint is None:
            return
        try:
            self.trainer.restore(stored.checkpoint)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise BadInput(
                f"{self.folder.path / files.CHECKPOINT} does not fit {self.trainer.network_name} as now defined; "
                "restore the network's definition, or choose another FolderName."
            ) from None
        self.measurer.restore(stored.checkpoint["measurer"])
        self.seconds = stored.checkpoint["seconds"]

    def _finish(self) -> None:
        """Also after a `break`, which ends a shorter run."""
        last = self.measure_if_due(is_last=True)
        if last:
            self.rows.append(last)
        step = self.trainer.step
        is_paused = self._is_paused()
        if self._has_stalled():
            say(f"Stopped at step {step}: {self.options.stop_after} measurements without a new best.")
        if is_paused:
            say(f"Paused at step {step} of {self.trainer.budget}.")
        if not self.writes:
            return
        if not is_paused:
            self.folder.save(files.WEIGHTS, self.trainer.plain_weights())
        self.dashboards.close()  # first: a finished run is never opened again to complete them
        if is_paused:
            self.folder.set_status(files.UNFINISHED, step, paused=True)
        else:
            self.folder.finish(step, stopped_early=step < self.trainer.budget)

    def _stop_if_diverged(self) -> None:
        step = self.trainer.first_bad_step()
        if step is not None:
            self._diverged(step)

    def _diverged(self, step: int) -> None:
        if self.writes:
            self.folder.set_status(files.DIVERGED, step)
        raise RunFailed(
            f"the run diverged at step {step}: its loss or its weights are no longer finite. "
            f"The measurements so far are kept in {self.folder.path}. Try a lower LR."
        )

    @contextmanager
    def _deferred_signals(self) -> Iterator[None]:
        """A signal lets the step end and saves it. A measurement, or a second Ctrl-C, does not wait."""

        def note(number: int, frame: object) -> None:
            # Among several processes, one that waited for its step to end could wait for one that has left.
            if self._measuring or self.machine.processes > 1 or self._signal == number == signal.SIGINT:
                raise Interrupted("Stopped. The same command goes on from the last checkpoint.", number)
            self._signal = self._signal or number

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
