import asyncio

from caisson_lib.base.errors import CaissonError, Reason
from caisson_vault.auth.tickets import MAX_PER_KEY
from tests.support.vault import refused


async def test_a_ticket_is_spent_once_among_replicas(vault, other, replicas):
    key = (await vault.CreateKey(scope="acme")).token
    ticket = (await vault.IssueTicket(key=key)).ticket
    dump = await replicas.dump()
    for secret in (ticket, key.removeprefix("caisson_")):
        assert secret not in dump and secret.encode().hex() not in dump

    attempts = (replica.RedeemTicket(ticket=ticket) for replica in (other, vault) * 4)
    results = await asyncio.gather(*attempts, return_exceptions=True)
    assert [result.key for result in results if not isinstance(result, CaissonError)] == [key]
    assert not await replicas.sql("SELECT FROM tickets")


async def test_tickets_need_a_key_expire_and_cannot_pile_up(vault, replicas):
    with refused(Reason.UNAUTHENTICATED):
        await vault.IssueTicket(key="caisson_" + "0" * 40)
    key = (await vault.CreateKey()).token
    tickets = [(await vault.IssueTicket(key=key)).ticket for _ in range(MAX_PER_KEY + 1)]
    assert (await vault.RedeemTicket(ticket=tickets[1])).key == key
    for wrong in (tickets[0], key, "", "\0"):
        with refused(Reason.UNAUTHENTICATED, "caisson console"):
            await vault.RedeemTicket(ticket=wrong)

    await replicas.sql("UPDATE tickets SET expires_at = now()")
    with refused(Reason.UNAUTHENTICATED, "expired"):
        await vault.RedeemTicket(ticket=tickets[-1])
    await vault.IssueTicket(key=key)
    assert len(await replicas.sql("SELECT FROM tickets")) == 1
