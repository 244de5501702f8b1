"""The host's end of the connection to a guest's agent. It trusts nothing that arrives."""

from caisson_vmm.agent.channel.calls import Channel

__all__ = ["Channel"]
