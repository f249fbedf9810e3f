"""The factor on a loss in fp16, which keeps its gradients from rounding to zero."""

from collections.abc import Iterator
from dataclasses import dataclass

_LOWEST, _HIGHEST = 2.0**-8, 2.0**32
_BACKOFF = 4
# Post-training takes few updates, so the scale must grow soon. About one in a hundred is redone.
GROWTH_INTERVAL = 50


@dataclass
class LossScale:
    """Always a power of two, so that scaling and unscaling round nothing."""

    value: float = 2.0**16
    updates: int = 0  # taken since it last changed

    def attempts(self) -> Iterator[float]:
        """The scales at which to try an update, until its gradient is finite."""
        scale = self.value
        while scale >= _LOWEST:
            yield scale
            scale /= _BACKOFF

    def succeeded(self, scale: float) -> None:
        self.updates = self.updates + 1 if scale == self.value else 1
        self.value = scale
        if self.updates == GROWTH_INTERVAL:
            self.value, self.updates = min(2 * scale, _HIGHEST), 0
