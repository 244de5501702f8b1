from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from caisson_lib.base.errors import CaissonError
from caisson_scheduler.model import mounts
from caisson_scheduler.model.mounts import Mount

picks = st.integers(0, 100)


class Writers(RuleBasedStateMachine):
    """One volume's writers, in turn. Contents are sets of writes."""

    def __init__(self):
        super().__init__()
        self.count = 0
        self.revision, self.stored = "0", frozenset()
        self.images = []
        self.attach()

    def attach(self):
        self.mount = Mount("work", "id", self.revision, "/data", read_only=False)
        # What earlier writers left and what was saved, which no rollback may take away.
        self.contents = self.promised = self.stored

    def fresh(self):
        self.count += 1
        return str(self.count)

    @rule()
    def write(self):
        self.contents |= {self.fresh()}

    @rule()
    def suspend(self):
        self.revision, self.stored = self.fresh(), self.contents
        (self.mount,) = mounts.revised([self.mount], {"/data": self.revision})
        self.snapshot()

    @rule()
    def save(self):
        self.suspend()
        self.mount, self.promised = mounts.saved(self.mount), self.contents

    @rule()
    def hand_over(self):
        self.suspend()
        self.attach()

    @rule()
    def snapshot(self):
        self.images.append((self.mount, self.contents))

    @rule(pick=picks)
    def snapshot_a_copy(self, pick):
        if self.images:
            mount, contents = self.images[pick % len(self.images)]
            copy = mounts.of_snapshot(mount, None)
            assert not mounts.written([copy, mounts.of_fork(mount, None)])
            self.images.append((copy, contents | {self.fresh()}))

    @rule(pick=picks, cold=st.booleans())
    def roll_back(self, pick, cold):
        if not self.images:
            return
        held, contents = self.images[pick % len(self.images)]
        try:
            kept = mounts.kept_in_rollback([held], [self.mount], cold)
        except CaissonError:
            assert not cold and held != self.mount
        else:
            assert cold or not kept
            self.contents = self.contents if kept else contents

    @invariant()
    def no_rollback_undoes_a_save_or_another_writers_work(self):
        assert self.contents >= self.promised


TestWriters = Writers.TestCase
