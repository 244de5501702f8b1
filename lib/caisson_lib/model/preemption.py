"""How a worker tells the api that a call was cut for want of memory, and by no one's wish."""


def preempted_during_call(sandbox_id: str) -> str:
    return (
        f"Sandbox {sandbox_id} was suspended during the call, because its worker was short of "
        "memory. It has lost nothing. Try again, or create it with its memory reserved."
    )
