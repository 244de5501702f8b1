"""`client.policies`: what a policy allows, and what policy a job needs."""

from collections.abc import Iterable

from caisson._async.transport import AsyncResource
from caisson._inputs import arguments
from caisson._model.convert import to_record
from caisson.records.vault import Explanation, Suggestion
from caisson_proto.api.v1 import advice_pb2 as pb
from caisson_proto.api.v1 import sandbox_pb2
from caisson_proto.api.v1.policy_pb2 import Policy


class AsyncPolicies(AsyncResource):
    async def explain(
        self,
        url: str,
        *,
        method: str = "GET",
        push: str = "",
        sandbox_id: str | None = None,
        policy: Policy | arguments.LocalPath | None = None,
        allow: arguments.Rules = (),
        deny: arguments.Rules = (),
        secrets: Iterable[str] = (),
        scope: str | None = None,
    ) -> Explanation:
        """Says which rule decides a URL, and why. Nothing is sent to the URL.

        With `sandbox_id`, that sandbox's policy, secrets and scope are the defaults, and `allow`,
        `deny` and `secrets` add to them. With `push`, the URL is a git repository's, and the
        question is whether that branch or ref may be pushed to it.
        """
        names = arguments.several(secrets)
        if sandbox_id is not None:
            sandbox = await self._sandbox(sandbox_id)
            policy = sandbox.policy if policy is None else policy
            scope = sandbox.scope if scope is None else scope
            names = [*sandbox.secrets, *names]
        request = pb.ExplainPolicyRequest(
            url=url,
            method=method,
            push=push,
            policy=arguments.policy(policy, allow, deny),
            scope=arguments.scope(scope),
            secrets=names,
        )
        reply = await self._transport.call(request, pb.ExplainPolicyResponse, repeatable=True)
        return to_record(Explanation, reply)

    async def suggest(self, sandbox_id: str, *, hosts_only: bool = False) -> Suggestion:
        """The smallest policy that lets through all that a sandbox tried, even if it is deleted."""
        request = pb.SuggestPolicyRequest(sandbox_id=sandbox_id, hosts_only=hosts_only)
        reply = await self._transport.call(request, pb.SuggestPolicyResponse)
        if not reply.policy.allow:
            await self._sandbox(sandbox_id)  # A mistyped id must not pass for a quiet sandbox.
        return to_record(Suggestion, reply)

    async def _sandbox(self, sandbox_id: str) -> sandbox_pb2.Sandbox:
        request = sandbox_pb2.GetSandboxRequest(sandbox_id=sandbox_id)
        return (await self._transport.call(request, sandbox_pb2.GetSandboxResponse)).sandbox
