"""Runs a pod's containers with the commands, variables, volumes and users that its spec has.

The image is this machine's system and this clone's environment. Seccomp profiles, resources and the
timing of probes are not applied.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from tests.support.installation import ROUTINE, wait_for
from tests.support.kubernetes import container as launcher

_CLONE = Path(__file__).parents[3]
_SYSTEM = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr")
_IMAGE = (*_SYSTEM, str(_CLONE), sys.prefix, sys.base_prefix)


class Pod:
    """`programs` is a folder that the image has on its PATH."""

    def __init__(self, template, node, network, address, secrets, hosts, programs=None):
        self.metadata, self.spec = template["metadata"], template["spec"]
        self.node, self.network, self.address = node, network, address
        self._secrets = secrets
        self._programs = programs or Path(sys.executable).parent
        self._folder = Path(tempfile.mkdtemp(dir=node.folder))
        sidecars = self.spec.get("initContainers", [])
        assert all(each["restartPolicy"] == "Always" for each in sidecars)
        assert self.spec["enableServiceLinks"] is False
        self.containers = {each["name"]: each for each in (*sidecars, *self.spec["containers"])}
        self.processes = {}
        self._volumes = {each["name"]: self._volume(each) for each in self.spec["volumes"]}
        (self._folder / "root").mkdir()
        (self._folder / "hosts").write_text(hosts)
        (self._folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")

    def start(self, *names):
        for name in names or self.containers:
            command = self.containers[name]["command"]
            with (self._folder / f"{name}.log").open("ab") as log:
                self.processes[name] = self._spawn(name, command, stdout=log, stderr=log)

    def wait_ready(self):
        def is_ready(container):
            for name, process in self.processes.items():
                assert process.poll() is None, self.log(name)[-3000:]
            probes = [container[key] for key in container if key.endswith("Probe")]
            return all(self._passes(container, probe) for probe in probes)

        for name, container in self.containers.items():
            wait_for(lambda container=container: is_ready(container), name)

    def passes(self, name, probe):
        return self._passes(self.containers[name], self.containers[name][probe])

    def exec(self, name, *command):
        process = self._spawn(name, command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output.decode()

    def stop(self):
        """As a deletion would: each hook and then SIGTERM, with the sidecars last."""
        for name, container in reversed(self.containers.items()):
            if hook := container.get("lifecycle", {}).get("preStop", {}).get("exec"):
                self.exec(name, *hook["command"])
            self.processes[name].terminate()
            status = self.processes.pop(name).wait(self.spec["terminationGracePeriodSeconds"])
            assert status == 0, self.log(name)[-3000:]

    def kill(self, *names):
        for name in names or list(self.processes):
            process = self.processes.pop(name)
            process.kill()
            process.wait()

    def reaches(self, address, port):
        with self.network.entered(), socket.socket() as probe:
            probe.settimeout(5)
            return probe.connect_ex((address, port)) == 0

    def log(self, name):
        path = self._folder / f"{name}.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def odd_lines(self):
        for name in self.containers:
            odd = [line for line in self.log(name).splitlines() if not ROUTINE.search(line)]
            yield from (f"[{name}] {line[:1000]}" for line in odd[-8:])

    def _passes(self, container, probe):
        action = probe.get("httpGet") or probe["tcpSocket"]
        named = {each["name"]: each["containerPort"] for each in container.get("ports", ())}
        port = named.get(action["port"], action["port"])
        if not self.reaches(self.address, port):
            return False
        if "path" not in action:
            return True
        with self.network.entered():
            url = f"{action['scheme'].lower()}://{self.address}:{port}{action['path']}"
            # The kubelet verifies no certificate either.
            return httpx.get(url, trust_env=False, verify=False, timeout=60).is_success

    def _volume(self, volume):
        if host := volume.get("hostPath"):
            folder = self.node.host_path(host["path"])
            if host["type"] == "DirectoryOrCreate":
                folder.mkdir(parents=True, exist_ok=True)
            return folder
        folder = self._folder / "volumes" / volume["name"]
        folder.mkdir(parents=True)
        if "emptyDir" in volume:
            folder.chmod(0o777)
            return folder
        if source := volume.get("secret"):
            files = self._secrets[source["secretName"]]
        else:
            source = volume["downwardAPI"]
            files = {each["path"]: self._field(each["fieldRef"]) for each in source["items"]}
        for name, text in files.items():
            (folder / name).write_text(text)
            (folder / name).chmod(source["defaultMode"])
            os.chown(folder / name, 0, self.spec["securityContext"].get("fsGroup", 0))
        return folder

    def _field(self, reference):
        if key := re.fullmatch(r"metadata.annotations\['(.+)'\]", reference["fieldPath"]):
            return self.metadata["annotations"][key[1]]
        return {"spec.nodeName": self.node.name}[reference["fieldPath"]]

    def _env(self, container):
        env = {"PATH": f"{self._programs}:/usr/sbin:/usr/bin:/sbin:/bin"}
        for source in container.get("envFrom", ()):
            env |= self._secrets[source["secretRef"]["name"]]
        for each in container.get("env", ()):
            if "value" in each:
                env[each["name"]] = each["value"]
            elif secret := each["valueFrom"].get("secretKeyRef"):
                env[each["name"]] = self._secrets[secret["name"]][secret["key"]]
            else:
                env[each["name"]] = self._field(each["valueFrom"]["fieldRef"])
        return env

    def _spawn(self, name, command, **options):
        container = self.containers[name]
        security = self.spec["securityContext"] | container.get("securityContext", {})
        mounts = {path: (path, True, "None") for path in (*_IMAGE, str(self._programs))}
        for path in ("/dev", "/sys"):
            mounts[path] = (path, not security.get("privileged"), "None")
        for file in ("hosts", "resolv.conf"):
            mounts[os.path.realpath(f"/etc/{file}")] = (self._folder / file, True, "None")
        for each in container["volumeMounts"]:
            how = each.get("readOnly", False), each.get("mountPropagation", "None")
            mounts[each["mountPath"]] = (self._volumes[each["name"]], *how)
        group = security.get("fsGroup")
        plan = {
            "root": self._folder / "root",
            "mounts": mounts,
            "read_only": security.get("readOnlyRootFilesystem", False),
            "no_new_privileges": not security.get("allowPrivilegeEscalation", True),
            "uid": security.get("runAsUser", 0),
            "gid": security.get("runAsGroup", 0),
            "groups": [group] if group else [],
            "command": command,
            "env": self._env(container),
        }
        argv = [*self.node.enter, "unshare", "--mount", "--propagation=unchanged"]
        argv += [] if self.spec.get("hostPID") else ["--pid", "--kill-child"]
        argv += [sys.executable, "-IS", launcher.__file__, json.dumps(plan, default=str)]
        with self.network.entered():
            return subprocess.Popen(argv, stdin=subprocess.DEVNULL, **options)
