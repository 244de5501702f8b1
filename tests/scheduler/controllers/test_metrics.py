from caisson_scheduler.controllers.metrics import OperationAges


def test_an_operation_ages_from_when_it_is_first_seen_until_it_ends():
    ages = OperationAges()
    sightings = [([], 0), (["a"], 10), (["a", "b"], 25), (["b"], 30), ([], 40), (["a"], 50)]
    assert [ages.oldest(*each) for each in sightings] == [0, 0, 15, 5, 0, 0]
