"""A sandbox: how one is made, and all that can be done with it."""

import math
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import ExitStack, aclosing, suppress
from typing import Self

from caisson import errors
from caisson._async import runtime
from caisson._async.client import AsyncClient
from caisson._async.code import AsyncContexts, context_id
from caisson._async.files import AsyncFiles
from caisson._async.ports import AsyncPorts
from caisson._async.processes import AsyncProcesses, OnOutput
from caisson._async.queue import OnProgress
from caisson._inputs import arguments
from caisson._inputs.arguments import Command, LocalPath, Rules
from caisson._model.capture import DEFAULT_MAX_OUTPUT
from caisson._model.cell import Cell
from caisson._model.convert import to_record
from caisson._model.units import Duration, Size, seconds
from caisson._sync import lease_renewal
from caisson.records import Event, Result, SandboxInfo, Snapshot, State, Volume
from caisson.records.code import CodeContext, Display, Execution
from caisson_proto.api.v1 import code_pb2, snapshot_pb2
from caisson_proto.api.v1 import sandbox_pb2 as pb
from caisson_proto.api.v1.policy_pb2 import Policy

_CLEAN_UP_SECONDS = 30


class AsyncSandbox:
    """A microVM. Get one from `create`, `fork`, `connect` or `list`.

    A `with` block deletes one from `create` or `fork` when it is left, and holds a lease on it in
    case the program is killed. It leaves one from `connect` or `list` as it is.
    """

    def __init__(self, client: AsyncClient, record: pb.Sandbox, *, owned: bool = False) -> None:
        self._owned = owned
        self._lease_seconds = lease_renewal.LEASE_SECONDS
        self._renewals = ExitStack()
        self._transport = client._transport
        self.client = client
        self.id = record.id
        self.info = to_record(SandboxInfo, record)
        """The sandbox as of this handle's last lifecycle call. `refresh` fetches it anew."""
        self.files = AsyncFiles(self._transport, self.id)
        self.processes = AsyncProcesses(self._transport, self.id)
        self.ports = AsyncPorts(self._transport, self.id)
        self.contexts = AsyncContexts(self._transport, self.id)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} {self.info.state}>"

    async def __aenter__(self) -> Self:
        if not self._owned:
            return self
        if self._lease_seconds:
            try:
                await self._renew_lease(self._lease_seconds)
            except BaseException:
                # Interrupted, so the block will not be left in the usual way.
                deletion = pb.DeleteSandboxRequest(sandbox_id=self.id)
                brief = self._transport.with_timeout(_CLEAN_UP_SECONDS)
                with suppress(errors.CaissonError):
                    await brief.call(deletion, pb.DeleteSandboxResponse)
                raise
        renewing = lease_renewal.renewing(self._transport.endpoint, self.id, self._lease_seconds)
        self._renewals.enter_context(renewing)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._owned:
            with self._renewals:
                await self.delete()

    async def _renew_lease(self, seconds: int) -> None:
        """One attempt, as the next renewal makes up for a failure."""
        request = pb.RenewLeaseRequest(sandbox_id=self.id, seconds=seconds)
        with suppress(errors.CaissonError):
            brief = self._transport.with_timeout(lease_renewal.ANSWER_SECONDS)
            await brief.call(request, pb.RenewLeaseResponse)

    @classmethod
    async def create(
        cls,
        template: str | Snapshot | None = None,
        *,
        cpus: int | None = None,
        memory: Size | None = None,
        disk: Size | None = None,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        allow: Rules = (),
        deny: Rules = (),
        policy: Policy | LocalPath | None = None,
        record: str | None = None,
        replay: str | None = None,
        secrets: Iterable[str] = (),
        volumes: Mapping[str, str | Volume] | None = None,
        idle_pause: Duration | None = None,
        idle_suspend: Duration | None = None,
        lifetime: Duration | None = None,
        checkpoint_every: Duration | None = None,
        lease: Duration | None = None,
        reserve_memory: bool = False,
        public: bool = False,
        scope: str | None = None,
        cold: bool = False,
        wait: Duration | None = None,
        on_progress: OnProgress = None,
        client: AsyncClient | None = None,
    ) -> Self:
        """Starts a sandbox, and returns once it takes commands.

        Args:
            template: A template's name, by default `base`, or a snapshot or its name or id.
            memory, disk: MiB, or text such as "2G".
            env: Variables for every command. The guest can read them; see `secrets`.
            allow, deny: Hosts, or rules, added to `policy`. With none, there is no network.
            policy: A `Policy`, or the path of a policy file.
            record: The name of a recording in which to store what the sandbox fetches.
            replay: The name of a recording that answers in place of the hosts. What it lacks is
                refused, or with `record` fetched.
            secrets: Names of secrets. The guest gets only a placeholder for each.
            volumes: A volume's name for each path, with ":ro" after it to share it read-only.
            idle_pause, idle_suspend, lifetime: Seconds, or text such as "6h". Zero is off.
            checkpoint_every: How often to store what it comes back from if its VM is lost. By
                default 10 minutes. Zero is off.
            lease: Deletes it this long after its creation or its last renewal by a `with` block.
                By default it has none until the block begins, and then 15 minutes. Zero is off.
            reserve_memory: Keep all of its memory free for it, so that a busy worker never holds
                or suspends it.
            public: Let anyone who knows the address reach its ports, with no token.
            scope: A scope at or below the key's own.
            cold: Boot from a snapshot's disk, without its memory and processes, in any shape.
            wait: How long to wait for room or for a quota. By default a minute, unless the
                operator has changed that. Zero refuses at once.
            on_progress: Takes each line of a template's first build, and news of a wait. By
                default, they are shown if stderr is a terminal, and logged otherwise.
        """
        client = client or AsyncClient.default()
        request = pb.CreateSandboxRequest(
            template=_reference(template),
            shape=arguments.shape(cpus, memory, disk),
            env=arguments.strings("env", env),
            labels=arguments.strings("labels", labels),
            policy=arguments.policy(policy, allow, deny, record, replay),
            secrets=arguments.several(secrets),
            timers=arguments.timers(idle_pause, idle_suspend, lifetime, checkpoint_every),
            lease_seconds=math.ceil(seconds(lease or 0)),
            volumes=arguments.mounts(volumes),
            ingress=pb.Ingress(public=True) if public else None,
            scope=scope or "",
            cold=cold,
            reserve_memory=reserve_memory,
            wait_seconds=_wait_seconds(wait),
            require_prepared=True,
        )
        box = None
        with suppress(errors.TemplateNotReadyError):
            box = await cls._create(client, request, on_progress)
        if box is None:
            await client.templates.prepare(
                request.template or "base",
                cpus=cpus,
                memory=memory,
                disk=disk,
                on_progress=on_progress,
            )
            request.require_prepared = False
            request.idempotency_key = ""
            box = await cls._create(client, request, on_progress)
        if lease is not None:
            box._lease_seconds = request.lease_seconds
        return box

    @classmethod
    async def _create(
        cls, client: AsyncClient, request: pb.CreateSandboxRequest, on_progress: OnProgress = None
    ) -> Self:
        try:
            reply = await client.queue._call(request, pb.CreateSandboxResponse, on_progress)
        except Exception:
            raise
        except BaseException:
            # Interrupted, and the server may finish regardless. The key finds what it made.
            brief = client._transport.with_timeout(_CLEAN_UP_SECONDS)
            request.wait_seconds = 0
            with suppress(errors.CaissonError):
                orphan = (await brief.call(request, pb.CreateSandboxResponse)).sandbox
                deletion = pb.DeleteSandboxRequest(sandbox_id=orphan.id)
                await brief.call(deletion, pb.DeleteSandboxResponse)
            raise
        return cls(client, reply.sandbox, owned=True)

    @classmethod
    async def connect(cls, sandbox_id: str, *, client: AsyncClient | None = None) -> Self:
        """A handle on an existing sandbox. It is not woken until it is used."""
        client = client or AsyncClient.default()
        request = pb.GetSandboxRequest(sandbox_id=sandbox_id)
        return cls(client, (await client._transport.call(request, pb.GetSandboxResponse)).sandbox)

    async def run(
        self,
        command: Command,
        *,
        stdin: runtime.Source | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout: Duration | None = None,
        check: bool = False,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> Result:
        """Runs a command to its end. If the call is interrupted, the command is killed.

        Args:
            command: A string for bash, or a program and its arguments, with no shell.
            stdin: Text, bytes, a binary file or an iterable of bytes. By default it is empty.
            timeout: Kills the whole process tree after this long, and sets `timed_out`.
            check: Raise `CommandError` unless the command succeeds.
            on_stdout, on_stderr: Take each piece of output, as text, when it comes.
            max_output: The result keeps this many bytes from the end of each stream.
        """
        message = arguments.command(command, env, cwd, user, timeout)
        async with self.client.queue._waking(self.id, self.info.state):
            result = await self.processes._run(message, stdin, on_stdout, on_stderr, max_output)
        if check and not result.ok:
            raise errors.CommandError(result)
        return result

    async def run_code(
        self,
        code: str,
        *,
        context: str | CodeContext | None = None,
        language: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: Duration | None = None,
        on_stdout: OnOutput | None = None,
        on_stderr: OnOutput | None = None,
        on_result: Callable[[Display], object] | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> Execution:
        """Runs a cell in a Jupyter kernel, whose variables last. An exception in it is `error`.

        The template `code-interpreter-v1` has a kernel ready. Interrupting the call interrupts
        the cell.

        Args:
            context: One from `contexts.create`. By default, the language's own.
            language: "python", the default, or "bash".
            env: Variables for this cell alone.
            timeout: Interrupts the cell after this long, and sets `error.timed_out`.
            on_stdout, on_stderr, on_result: Take each piece of output when it comes.
            max_output: How much to keep of the end of each stream, and of the results.
        """
        if not isinstance(code, str):
            raise errors.InvalidArgumentError(f"code must be text, not {type(code).__name__}.")
        request = code_pb2.RunCodeRequest(
            sandbox_id=self.id,
            code=code,
            context_id=context_id(context or ""),
            language=language or "",
            env=arguments.strings("env", env),
            timeout_ms=math.ceil(seconds(timeout or 0) * 1000),
        )
        cell = Cell(max_output)
        async with aclosing(self._transport.stream(request, code_pb2.RunCodeResponse)) as events:
            async for event in events:
                if (result := cell.add(event)) and on_result:
                    await runtime.notify(on_result, result)
                for text, callback in ((event.stdout, on_stdout), (event.stderr, on_stderr)):
                    if text and callback:
                        await runtime.notify(callback, text)
        return cell.execution()

    def _take(self, record: pb.Sandbox) -> None:
        self.info = to_record(SandboxInfo, record)

    async def refresh(self) -> SandboxInfo:
        request = pb.GetSandboxRequest(sandbox_id=self.id)
        self._take((await self._transport.call(request, pb.GetSandboxResponse)).sandbox)
        return self.info

    async def delete(self, *, discard_volume_changes: bool = False) -> None:
        """Ends the sandbox and frees all that it holds. Deleting it again succeeds.

        Its writable volumes are saved first, unless `discard_volume_changes` is set.
        """
        request = pb.DeleteSandboxRequest(
            sandbox_id=self.id, discard_volume_changes=discard_volume_changes
        )
        self._take((await self._transport.call(request, pb.DeleteSandboxResponse)).sandbox)

    async def pause(self) -> None:
        """Stops its CPUs, and keeps its memory on the worker. Any command or file call wakes it."""
        request = pb.PauseSandboxRequest(sandbox_id=self.id)
        self._take((await self._transport.call(request, pb.PauseSandboxResponse)).sandbox)

    async def suspend(self) -> None:
        """Stores it durably, and frees its worker. Any command or file call wakes it."""
        request = pb.SuspendSandboxRequest(sandbox_id=self.id)
        self._take((await self._transport.call(request, pb.SuspendSandboxResponse)).sandbox)

    async def resume(
        self, *, cold: bool = False, wait: Duration | None = None, on_progress: OnProgress = None
    ) -> None:
        """Wakes it. `cold` boots from the disk alone: files stay, and processes are lost.

        `wait` and `on_progress` are as in `create`.
        """
        request = pb.ResumeSandboxRequest(
            sandbox_id=self.id, cold=cold, wait_seconds=_wait_seconds(wait)
        )
        reply = await self.client.queue._call(request, pb.ResumeSandboxResponse, on_progress)
        self._take(reply.sandbox)

    async def snapshot(
        self, name: str | None = None, *, temporary: bool = False, lifetime: Duration | None = None
    ) -> Snapshot:
        """Keeps its memory and disk, to roll back to or to use as a template.

        A `temporary` snapshot is deleted with the sandbox. Any other outlives it. One with a
        `lifetime`, such as "7d", is deleted when it is that old.
        """
        request = snapshot_pb2.CreateSnapshotRequest(
            sandbox_id=self.id,
            name=name or "",
            temporary=temporary,
            lifetime_seconds=math.ceil(seconds(lifetime or 0)),
        )
        reply = await self._transport.call(request, snapshot_pb2.CreateSnapshotResponse)
        return to_record(Snapshot, reply.snapshot)

    async def rollback(
        self,
        snapshot: str | Snapshot | None = None,
        *,
        cold: bool = False,
        wait: Duration | None = None,
        on_progress: OnProgress = None,
    ) -> None:
        """Goes back to a snapshot, with the volumes that it holds. Its id and policy stay.

        The default is its last or, if it has none, the fork or snapshot that it was made from.
        `cold` boots from the snapshot's disk, without its memory and processes. One that has no
        VM needs room for it: `wait` and `on_progress` are as in `create`.
        """
        request = pb.RollbackSandboxRequest(
            sandbox_id=self.id,
            snapshot=_reference(snapshot),
            cold=cold,
            wait_seconds=_wait_seconds(wait),
        )
        reply = await self.client.queue._call(request, pb.RollbackSandboxResponse, on_progress)
        self._take(reply.sandbox)

    async def resize(
        self,
        *,
        cpus: int | None = None,
        memory: Size | None = None,
        disk: Size | None = None,
        cold: bool = False,
        wait: Duration | None = None,
        on_progress: OnProgress = None,
    ) -> None:
        """Changes what is given, and leaves it running. Its id and its files stay.

        A disk grows while it runs. Any other change needs `cold`, which boots it from its disk
        and so ends its processes. `wait` and `on_progress` are as in `create`.
        """
        request = pb.ResizeSandboxRequest(
            sandbox_id=self.id,
            shape=arguments.shape(cpus, memory, disk),
            cold=cold,
            wait_seconds=_wait_seconds(wait),
        )
        reply = await self.client.queue._call(request, pb.ResizeSandboxResponse, on_progress)
        self._take(reply.sandbox)

    async def fork(
        self,
        count: int = 1,
        *,
        public: bool = False,
        wait: Duration | None = None,
        on_progress: OnProgress = None,
    ) -> list[Self]:
        """Makes up to 100 independent copies, memory and processes included: all, or none.

        Their ports are private unless `public` is set. Each has a lease only in its own block.
        `wait` and `on_progress` are as in `create`.
        """
        count = arguments.whole_number("count", count, 1, 100)
        ingress = pb.Ingress(public=True) if public else None
        request = pb.ForkSandboxRequest(
            sandbox_id=self.id, count=count, ingress=ingress, wait_seconds=_wait_seconds(wait)
        )
        reply = await self.client.queue._call(request, pb.ForkSandboxResponse, on_progress)
        return [type(self)(self.client, record, owned=True) for record in reply.sandboxes]

    async def set_policy(
        self,
        policy: Policy | LocalPath | None = None,
        *,
        allow: Rules = (),
        deny: Rules = (),
        record: str | None = None,
        replay: str | None = None,
    ) -> None:
        """Replaces the whole policy, and ends the connections that the new one forbids."""
        merged = arguments.policy(policy, allow, deny, record, replay)
        request = pb.UpdateSandboxRequest(sandbox_id=self.id, policy=merged)
        self._take((await self._transport.call(request, pb.UpdateSandboxResponse)).sandbox)

    async def set_timers(
        self,
        *,
        idle_pause: Duration | None = None,
        idle_suspend: Duration | None = None,
        lifetime: Duration | None = None,
        checkpoint_every: Duration | None = None,
    ) -> None:
        """Changes the timers that are given. Each counts from now, and zero is off.

        `checkpoint_every` counts from the last checkpoint, which turning it off deletes.
        """
        timers = arguments.timers(idle_pause, idle_suspend, lifetime, checkpoint_every)
        request = pb.UpdateSandboxRequest(sandbox_id=self.id, timers=timers)
        self._take((await self._transport.call(request, pb.UpdateSandboxResponse)).sandbox)

    async def set_ingress(
        self, *, public: bool | None = None, host_header: str | None = None
    ) -> None:
        """Changes what is given. `host_header` replaces `Host`, with `${PORT}` for the port."""
        ingress = pb.Ingress(public=public, host_header=host_header)
        request = pb.UpdateSandboxRequest(sandbox_id=self.id, ingress=ingress)
        self._take((await self._transport.call(request, pb.UpdateSandboxResponse)).sandbox)

    def events(self, *, after: int = 0, follow: bool = False) -> AsyncGenerator[Event, None]:
        """Yields its changes in order; with `follow`, future ones too."""
        return self.client.events(self.id, after=after, follow=follow)

    @classmethod
    async def list(
        cls,
        *,
        states: Iterable[State] = (),
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
        client: AsyncClient | None = None,
    ) -> list[Self]:
        """Sandboxes that have all of `labels`, newest first; by default, all but the deleted."""
        client = client or AsyncClient.default()
        request = pb.ListSandboxesRequest(
            states=arguments.states(states), labels=arguments.label_filters(labels)
        )
        records = await client._transport.collect(request, pb.ListSandboxesResponse, limit)
        return [cls(client, record) for record in records]


def _wait_seconds(wait: Duration | None) -> int | None:
    return None if wait is None else math.ceil(seconds(wait))


def _reference(snapshot: str | Snapshot | None) -> str:
    return snapshot.id if isinstance(snapshot, Snapshot) else snapshot or ""
