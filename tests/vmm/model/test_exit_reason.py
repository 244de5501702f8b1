import pytest
from hypothesis import given
from hypothesis import strategies as st

from caisson_vmm.model.exit_reason import has_shut_down, why_ended

PANIC = "[ 9.1] Kernel panic - not syncing: Attempted to kill init!\n" + "[ 9.2] trace\n" * 40


@pytest.mark.parametrize(
    ("console", "cause", "runs_on"),
    [
        ("[    5.100000] reboot: Power down", "powered off", True),
        ("[ 5.1] reboot: Power off not available: System halted instead", "powered off", True),
        ("[ 5.1] sysrq: Power Off", "powered off", True),
        ("no newline[ 5.1] reboot: System halted", "powered off", True),
        ("[ 5.1] reboot: Restarting system\n[ 5.2] reboot: machine restart", "rebooted", False),
        (PANIC, "panicked (Attempted to kill init!)", False),
        ("[ 5.1] reboot: Power down\nand yet more", "crashed or was killed", False),
        ("", "crashed or was killed", False),
    ],
)
def test_the_console_tells_why_a_vm_ended(console, cause, runs_on):
    assert cause in why_ended(console) and has_shut_down(console) == runs_on
    assert console.strip().rpartition("\n")[2] in why_ended(console)


@given(st.lists(st.text(max_size=300).filter(str.isprintable) | st.just(PANIC), max_size=30))
def test_a_reason_is_one_short_line_whatever_the_guest_wrote(lines):
    reason = why_ended("\n".join(lines))
    assert len(reason) < 800 and "\n" not in reason
