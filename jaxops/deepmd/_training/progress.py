"""Progress with an ETA: a bar on a terminal, and lines that suit a log file too."""

import logging
import math
import time
from collections.abc import Mapping

from tqdm import tqdm

_log = logging.getLogger(__name__)

_QUANTITIES = {
    "rmse_e": "energy {:.2e} eV/atom",
    "rmse_f": "force {:.2e} eV/Å",
    "rmse_v": "virial {:.2e} eV/atom",
    "rmse_ae": "atomic energy {:.2e} eV",
    "rmse_pf": "weighted force {:.2e} eV/Å",
}
_SECONDS_BETWEEN_LINES = 60


class Progress:
    def __init__(self, step: int, total: int, timed: bool, quiet: bool) -> None:
        self._first, self._total, self._timed = step, total, timed
        self._bar = tqdm(
            initial=step, total=total, unit="step", smoothing=0.05, disable=quiet or None
        )
        self._last_line = (step, time.monotonic())

    def close(self) -> None:
        self._bar.close()

    def advance(self, step: int) -> None:
        if step == self._first:  # Compilation would spoil the first estimates.
            self._bar.unpause()
            self._last_line = (step, time.monotonic())
        elif not self._bar.disable:
            self._bar.update(step - self._bar.n)
        elif time.monotonic() - self._last_line[1] > _SECONDS_BETWEEN_LINES:
            self.report(step, {})

    def report(self, step: int, errors: Mapping[str, float]) -> None:
        """Log a line with these errors, and the pace since the last line."""
        words = [f"step {step}/{self._total}"]
        words += [
            text.format(errors[column])
            for column, text in _QUANTITIES.items()
            if not math.isnan(errors.get(column, math.nan))
        ]
        (last_step, last_time), now = self._last_line, time.monotonic()
        if step > last_step:
            pace = (now - last_time) / (step - last_step)
            words += [f"{pace * 1000:.1f} ms/step"] * self._timed
            words += [f"ETA {tqdm.format_interval(pace * (self._total - step))}"]
        self._last_line = (step, now)
        _log.info("  ".join(words))
