"""What changes over a run. Under `max_time`, the schedules fit whichever limit comes first."""

from dataclasses import dataclass

from nerfkit.config.settings import TrainSettings

_MOST_CROPPED = 0.25  # of `max_time`: a short run must still see the whole of its images


@dataclass(frozen=True)
class Schedule:
    """Each method takes the steps done and the seconds on the run's clock."""

    train: TrainSettings

    def finished(self, step: int, elapsed: float) -> bool:
        return step >= self.train.N_iters or self._time_used(elapsed) >= 1

    def progress(self, step: int, elapsed: float) -> float:
        """From 0 to 1."""
        return min(1.0, max(step / max(1, self.train.N_iters), self._time_used(elapsed)))

    def learning_rate(self, step: int, elapsed: float) -> float:
        """The classic model's."""
        train = self.train
        # A run that ends by the clock ends at the rate that `N_iters` steps would have reached.
        reached = max(step, train.N_iters * self._time_used(elapsed))
        return train.lrate * 0.1 ** (reached / (1000 * train.lrate_decay) if train.lrate_decay else 0)

    def cropped(self, step: int, elapsed: float) -> bool:
        train = self.train
        return train.no_batching and step < train.precrop_iters and self._time_used(elapsed) < _MOST_CROPPED

    def seconds_left(self, step: int, elapsed: float, seconds_per_step: float) -> float:
        by_steps, limit = (self.train.N_iters - step) * seconds_per_step, self.train.max_time
        return max(0.0, by_steps if limit is None else min(by_steps, limit - elapsed))

    def _time_used(self, elapsed: float) -> float:
        return elapsed / self.train.max_time if self.train.max_time else 0.0
