"""The life of a run in its folder: beginning or resuming, checkpoints, measurements, the end."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pcngd.dashboards import Dashboards
from pcngd.errors import BadInput, Interrupted, RunFailed, say
from pcngd.measures.measurer import Measurer
from pcngd.runs import files
from pcngd.runs.config import check_that_processes_agree, config_of
from pcngd.runs.folder import RunFolder, Stored
from pcngd.runs.machine import explain_lack_of_memory, explain_lost_process, is_out_of_memory, threads_for
from pcngd.runs.naming import run_path
from pcngd.runs.progress import Progress, closing_table
from pcngd.training.trainer import Trainer

# A GPU is asked whether the run has diverged only this often, since the host must wait for the answer.
STEPS_BETWEEN_CHECKS = 100


class RunRecord:
    """The checkpoint is written before each measurement, so the measurements never run ahead of it."""

    def __init__(self, trainer: Trainer[Any], measurer: Measurer, rows: list[files.Row]) -> None:
        self.trainer, self.measurer, self.rows = trainer, measurer, rows
        self.settings, self.machine = trainer.settings, trainer.machine
        self.folder = RunFolder(run_path(self.settings))
        self.writes = self.machine.rank == 0
        self.config = config_of(trainer, measurer.gradients.sample_sizes)
        self.dashboards = Dashboards(self.settings, self.folder.path, self.config)
        self.has_work = False
        self.seconds = 0.0  # spent in steps
        self._signal: int | None = None
        self._saved_step = -1
        self._measuring = False

    @contextmanager
    def open(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.folder.release)
            stack.enter_context(explain_lost_process(self.settings.patience))
            check_that_processes_agree(self.config, self.machine)
            stored = self.machine.from_first(self._claim)
            self.rows[:] = stored.rows
            self._announce(stored)
            self.has_work = stored.state != "finished" and stored.step <= self.trainer.budget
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
        data = self.trainer.data
        say(closing_table(self.rows[-1], data.names, data.counts, Path(self.settings.FolderName)))

    def remaining_steps(self) -> Iterator[int]:
        step = self.trainer.step
        while self.has_work and step < self.trainer.budget:
            self._between_steps()
            # A caller that skips an update must not loop for ever.
            yield (step := max(step + 1, self.trainer.next_step()))
            self.progress.advance(self.trainer.step)

    def measure_if_due(self) -> files.Row | None:
        """The new measurement; None if none is due, or if the folder already holds this step's."""
        step, last_measured = self.trainer.step, self.rows[-1]["step"] if self.rows else -1
        if not self.has_work or not (self.measurer.is_due() or step == last_measured):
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
                self.folder.append(row)
                self.dashboards.log(row)
            self.progress.show(row)
        self.measurer.remember_weights()
        self._lap = time.monotonic()
        return row

    def _between_steps(self) -> None:
        if self.machine.device.type == "cpu" or self.trainer.step % STEPS_BETWEEN_CHECKS == 0:
            self._stop_if_diverged()
        self._stop_if_asked()
        due = self.writes and time.monotonic() - self._last_checkpoint >= self.settings.checkpoint_seconds
        if self.machine.from_first(lambda: due) if self.trainer.state_is_spread else due:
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
        state = {"seconds": self.seconds, "measurer": self.measurer.state(), **self.trainer.state()}
        if self.writes:
            self.folder.save_checkpoint(self.config, state)
        self._saved_step = self.trainer.step
        self._last_checkpoint = self._lap = time.monotonic()

    def _claim(self) -> Stored:
        self.folder.acquire()
        return self.folder.read(self.config, self.trainer.budget)

    def _announce(self, stored: Stored) -> None:
        say(f"Run {self.folder.path}, seed {self.settings.seed}, on {self.machine.device}")
        if stored.state == "diverged":
            raise RunFailed(f"this run diverged at step {stored.step}, and would again. Try a lower LR.")
        if stored.state == "finished":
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
                f"{self.folder.path / files.CHECKPOINT} does not fit {self.settings.Architecture} as now defined; "
                "restore the network's definition, or choose another FolderName."
            ) from None
        self.measurer.restore(stored.checkpoint["measurer"])
        self.seconds = stored.checkpoint["seconds"]

    def _finish(self) -> None:
        if self.writes:
            self.folder.save(files.WEIGHTS, self.trainer.plain_weights())
            self.dashboards.close()  # first: a finished run is never opened again to complete them
            self.folder.set_status("finished", self.trainer.step)

    def _stop_if_diverged(self) -> None:
        step = self.trainer.first_bad_step()
        if step is not None:
            self._diverged(step)

    def _diverged(self, step: int) -> None:
        if self.writes:
            self.folder.set_status("diverged", step)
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
