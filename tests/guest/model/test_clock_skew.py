from caisson_guest.model.clock_skew import ClockSkew

SECOND = 10**9


def test_slow_pings_do_not_turn_the_clock_back():
    skew = ClockSkew()
    behind = [-5, -3, 0, -5, 2, -9, -7, -8]
    assert [skew.step(each * SECOND) // SECOND for each in behind] == [0, 0, 0, 0, 2, 0, 0, -7]
