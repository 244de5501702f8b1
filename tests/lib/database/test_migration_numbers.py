from pathlib import Path


def test_each_migration_has_a_number_of_its_own():
    """Of two with one number, only one would be applied."""
    folders = list((Path(__file__).parents[3] / "services").rglob("migrations"))
    assert folders
    for folder in folders:
        numbers = [int(path.name.split("_")[0]) for path in folder.glob("*.sql")]
        assert len(numbers) == len(set(numbers)), folder
