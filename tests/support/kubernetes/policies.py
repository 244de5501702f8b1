"""Turns network policies into nftables rules for one pod's namespace."""


def selects(selector, labels):
    assert selector.keys() <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def _peers(peers, field, pods):
    if not peers:
        yield ""
    for peer in peers:
        if block := peer.get("ipBlock"):
            others = (f"ip {field} != {each}" for each in block.get("except", ()))
            yield " ".join([f"ip {field} {block['cidr']}", *others])
        else:
            assert peer.keys() == {"podSelector"}
            chosen = (each for each, labels in pods.items() if selects(peer["podSelector"], labels))
            yield from (f"ip {field} {address}" for address in chosen)


def _ports(ports):
    if not ports:
        yield ""
    for each in ports:
        yield f"{each['protocol'].lower()} dport {each['port']}-{each.get('endPort', each['port'])}"


def ruleset(policies, labels, pods):
    """`pods` has every pod's labels by its address."""
    own = [each["spec"] for each in policies if selects(each["spec"]["podSelector"], labels)]
    lines = ["flush ruleset", "table ip policies {"]
    for direction, side, hook, field, device in (
        ("Ingress", "from", "input", "saddr", "iif"),
        ("Egress", "to", "output", "daddr", "oif"),
    ):
        if binding := [spec for spec in own if direction in spec["policyTypes"]]:
            lines += [f"chain {hook} {{", f"type filter hook {hook} priority 0"]
            lines += [f"{device} lo accept", "ct state established,related accept"]
            lines += [
                f"{peer} {port} accept"
                for spec in binding
                for rule in spec.get(direction.lower(), ())
                for peer in _peers(rule.get(side, ()), field, pods)
                for port in _ports(rule.get("ports", ()))
            ]
            lines += ["meta l4proto tcp reject with tcp reset", "drop", "}"]
    return "\n".join([*lines, "}", ""])
