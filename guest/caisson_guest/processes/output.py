from caisson_guest.processes.logs import LogStore


def OutputBudget(_: int) -> LogStore:  # noqa: N802
    return LogStore.on_disk()
