from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from caisson_lib.base.errors import CaissonError, Reason
from caisson_scheduler.model.records import public_state
from caisson_scheduler.model.states import RESIDENT, TABLE, Action, State, Work, decide, needs_room
from caisson_scheduler.operations.steps import STEPS


class Life(RuleBasedStateMachine):
    """Applies each move's work to a model of the worker and the store.

    The model knows nothing of the table's states, so it catches a move whose work cannot be done
    from where the sandbox is, or does not lead to where the table says.
    """

    def __init__(self):
        super().__init__()
        self.state = State.STARTING
        self.vm = None
        self.has_room = True
        self.writes = 0
        self.writes_in_vm = self.writes_in_store = None
        self.apply(Action.CREATE)

    @rule()
    def write(self):
        if self.vm == "running":
            self.writes = self.writes_in_vm = self.writes_in_vm + 1

    @rule(action=st.sampled_from([action for action in Action if action != Action.DELETE]))
    def call(self, action):
        self.apply(action)

    @rule(chance=st.integers(0, 7))
    def seldom_delete(self, chance):
        if chance == 7:
            self.apply(Action.DELETE)
            assert self.state is State.DELETED

    def apply(self, action):
        try:
            move = decide("box", self.state, action, "the guest crashed")
        except CaissonError as error:
            reasons = {State.DELETED: Reason.SANDBOX_NOT_FOUND, State.LOST: Reason.SANDBOX_LOST}
            assert error.reason == reasons.get(self.state, Reason.WRONG_STATE)
            return
        assert move.event or move.to is self.state
        self.has_room |= needs_room(self.state, move)
        self.work(move.work, action)
        self.has_room &= self.vm in ("running", "paused")
        self.state = move.to

    def work(self, work, action):
        alive = self.vm in ("running", "paused")
        match work:
            case Work.CREATE:
                assert self.vm is None and self.writes_in_store is None
                self.vm, self.writes_in_vm = "running", 0
            case Work.PAUSE | Work.UNPAUSE:
                assert alive
                self.vm = "paused" if work is Work.PAUSE else "running"
            case Work.SUSPEND:
                assert alive
                self.vm, self.writes_in_store, self.writes_in_vm = None, self.writes_in_vm, None
            case Work.RESTORE if action is Action.ROLLBACK:
                self.vm, self.writes, self.writes_in_vm = "running", 0, 0
            case Work.RESTORE if self.vm == "ended":
                assert action is Action.COLD_RESUME
                self.vm = "running"
            case Work.RESTORE:
                assert self.vm is None
                self.vm, self.writes_in_vm = "running", self.writes_in_store
            case Work.SNAPSHOT | Work.FORK | Work.SAVE:
                assert alive or (self.vm is None and self.writes_in_store == self.writes)
            case Work.RECORD:
                assert alive
                self.vm = "ended"
            case Work.DELETE:
                self.vm = self.writes = self.writes_in_vm = self.writes_in_store = None

    @invariant()
    def the_state_describes_the_vm(self):
        vms = {State.RUNNING: "running", State.PAUSED: "paused", State.LOST: "ended"}
        assert self.vm == vms.get(self.state)

    @invariant()
    def room_is_held_exactly_while_there_is_a_vm(self):
        assert self.has_room == (self.state in RESIDENT)

    @invariant()
    def only_a_rollback_or_a_delete_loses_a_write(self):
        assert (self.writes_in_vm if self.vm else self.writes_in_store) == self.writes


TestLife = Life.TestCase


def test_every_state_is_public_and_all_work_has_steps():
    assert len({public_state(state) for state in TABLE}) == len(State)
    works = {move.work for moves in TABLE.values() for move in moves.values()}
    assert works == {*STEPS, Work.NOTHING}


def test_a_sandbox_that_exists_can_always_get_back_to_running():
    for state in set(State) - {State.DELETED}:
        assert any(move.to is State.RUNNING for move in TABLE[state].values())
