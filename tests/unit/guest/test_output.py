import random

from hypothesis import given
from hypothesis import strategies as st

from caisson_guest.processes import output
from caisson_guest.processes.output import SKIPPED, STDERR, STDOUT, OutputBudget, OutputLog

KIB = 1024
CHUNK = bytes(64 * KIB)
NOISE = random.Random(0).randbytes(128 * KIB)
sizes = st.sampled_from([1, 100, 5000, 64 * KIB])
steps = st.tuples(
    st.integers(0, 2), st.sampled_from([STDOUT, STDERR, STDOUT, "read", "finish"]), sizes
)


def fill(log):
    while log.has_room:
        log.append(STDOUT, CHUNK)


def drain(log, offset=0):
    pieces = []
    while piece := log.read(offset, 128 * KIB):
        pieces.append(piece)
        offset = piece.end
    return pieces


@given(st.lists(steps, min_size=30, max_size=120), st.integers(64 * KIB, 512 * KIB))
def test_readers_get_what_was_written_and_the_total_is_bounded(steps, limit):
    budget = OutputBudget(limit)
    logs = [OutputLog(budget, drop_unread=index == 2) for index in range(3)]
    written, kinds, offsets = [b""] * 3, [b""] * 3, [0] * 3
    logs[0].count_reader(1)
    for number, (index, action, size) in enumerate(steps):
        log = logs[index]
        if action == "read" and (piece := log.read(offsets[index], size)):
            span = slice(offsets[index], piece.end)
            if piece.kind == SKIPPED:
                assert index == 2 or (index == 1 and log.ended)
            else:
                assert piece.data == written[index][span] and 0 < len(piece.data) <= size
                assert set(kinds[index][span]) == {piece.kind}
            offsets[index] = piece.end
        elif action == "finish" and size == 1:
            log.finish()
        elif action in (STDOUT, STDERR) and log.has_room and not log.ended:
            log.append(action, data := NOISE[number : number + size])
            written[index] += data
            kinds[index] += bytes([action]) * size
            # Two logs can each pin a least allowance, one read, and a chunk that is partly read.
            assert budget.retained <= limit + 2 * (output.MIN_UNREAD + 2 * len(CHUNK) + KIB)
        assert budget.retained == sum(each.size for each in logs)
    for log in logs:
        log.discard()
    assert (budget.retained, budget.pinned, budget.logs) == (0, 0, {})


def test_a_log_keeps_a_bounded_history_behind_its_reader():
    log = OutputLog(OutputBudget(2**40), drop_unread=False)
    while log.end < 3 * output.MAX_HISTORY:
        mark = log.end
        fill(log)
        assert log.end - mark <= output.MAX_UNREAD + len(CHUNK)
        assert log.size <= output.MAX_UNREAD + output.MAX_HISTORY
        assert log.start <= max(mark - output.MAX_HISTORY * 9 // 10, 0)
        drain(log, mark)
    assert drain(log)[0].kind == SKIPPED


def test_tiny_alternating_writes_are_charged_for_their_overhead():
    log = OutputLog(OutputBudget(2**40), drop_unread=False)
    while log.has_room:
        log.append(log.end % 2, b"x")
    assert log.end <= output.MAX_UNREAD // output.CHUNK_OVERHEAD


def test_a_hoarder_leaves_others_some_room_and_wakes_them_when_read():
    budget = OutputBudget(1024 * KIB)
    hoarder, other = OutputLog(budget, False), OutputLog(budget, False)
    fill(hoarder)
    fill(other)
    assert other.end == len(CHUNK)
    woken = []
    other.when_room(lambda: woken.append(other))
    drain(hoarder)
    assert woken == [other]


def test_what_was_read_goes_before_an_ended_commands_unread_result():
    budget = OutputBudget(1024 * KIB)
    result, chatty = OutputLog(budget, False), OutputLog(budget, False)
    result.append(STDOUT, b"result")
    result.finish()
    for _ in range(100):
        chatty.append(STDOUT, CHUNK)
        chatty.mark_read(chatty.end)
    assert chatty.start > 0 and drain(result)[0].data == b"result"


def test_an_unattended_log_waits_only_for_a_reader_that_is_there():
    log = OutputLog(OutputBudget(2**40), False, drop_unattended=True)
    log.count_reader(1)
    log.append(output.STDOUT, bytes(output.MAX_UNREAD))
    assert not log.has_room
    woken = []
    log.when_room(lambda: woken.append(True))
    log.count_reader(-1)
    assert woken
