"""Which member of a cluster may call what. A method that is not named here takes no remote call."""

from caisson_lib.cluster.identity import Kind

_CALLERS = {
    "caisson.api.v1": Kind.API,
    "caisson.scheduler.v1.FleetService.LocateSandbox": Kind.API,
    "caisson.scheduler.v1.FleetService.LocateUpload": Kind.API,
    "caisson.scheduler.v1.FleetService.ListSandboxIds": Kind.API,
    "caisson.scheduler.v1.FleetService.NoteTokenHolder": Kind.API,
    "caisson.scheduler.v1.FleetService.TickLeases": Kind.API,
    "caisson.scheduler.v1.FleetService.NoteLink": Kind.API,
    "caisson.scheduler.v1.FleetService.FindLinks": Kind.API,
    "caisson.scheduler.v1.FleetService.EndLink": Kind.API,
    "caisson.vault.v1.AuthenticationService": Kind.API,
    "caisson.vault.v1.AuthenticationService.IssueRootKey": None,
    "caisson.vmm.v1.BuilderService.StoreUpload": Kind.API,
    "caisson.vault.v1.DataKeyService": Kind.SCHEDULER,
    "caisson.vault.v1.GrantService": Kind.SCHEDULER,
    "caisson.vault.v1.MembershipService.Dismiss": Kind.SCHEDULER,
    "caisson.vmm.v1": Kind.SCHEDULER,
    "caisson.vmm.v1.ResponseService": None,
    "caisson.scheduler.v1.ClaimService": Kind.WORKER,
    "caisson.scheduler.v1.FleetService.Heartbeat": Kind.WORKER,
    "caisson.scheduler.v1.FleetService.Leave": Kind.WORKER,
    "caisson.scheduler.v1.FleetService.ResolveTemplate": Kind.WORKER,
    "caisson.scheduler.v1.FleetService.GetStoreKey": Kind.WORKER,
    "caisson.scheduler.v1.FleetService.MayBePlain": Kind.WORKER,
    "caisson.vault.v1.GatewayService": Kind.WORKER,
    "caisson.vault.v1.MembershipService.Renew": Kind.WORKER,
    "caisson.vault.v1.MembershipService.Join": Kind.JOIN,
}
# Those that are trusted to say which user a call is for.
MAY_FORWARD_CALLER = (Kind.API, Kind.SCHEDULER)


def may_call(kind: Kind, method: str) -> bool:
    """The entry for the method decides, or else that for its service, or for its package."""
    while method and method not in _CALLERS:
        method = method.rpartition(".")[0]
    return _CALLERS.get(method) is kind
