"""How far to step the clock, given the time in the host's pings."""

_MAX_SKEW_NS = 500_000_000
_PINGS_TO_GO_BACK = 3


class ClockSkew:
    """A ping that was slow on its way makes the clock look fast, and can never make it look slow.

    So the clock goes forward on one ping, and back only by what several agree on.
    """

    def __init__(self) -> None:
        self._ahead: list[int] = []

    def step(self, behind_ns: int) -> int:
        if behind_ns >= -_MAX_SKEW_NS:
            self._ahead = []
            return behind_ns if behind_ns > _MAX_SKEW_NS else 0
        self._ahead.append(behind_ns)
        if len(self._ahead) < _PINGS_TO_GO_BACK:
            return 0
        agreed, self._ahead = max(self._ahead), []
        return agreed
