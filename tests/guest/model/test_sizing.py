from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.model.sizing import MIB, divide
from caisson_guest.services.processes.logs import MEMORY_LIMIT


@given(st.integers(32 * MIB, 2**40))
def test_commands_get_most_of_the_memory_but_never_the_agents(available):
    sizing = divide(available)
    assert available * 0.74 < sizing.command_memory_bytes < available - MEMORY_LIMIT
