"""Run by an earlier release's Python, so it can use only that release's SDK.

Its arguments are an OCI archive, and the secret's value. It prints what it stored, as JSON.
"""

import json
import sys
import time

from caisson import Client, Sandbox

# What it holds, and the placeholder in its environment, are in memory only.
SERVER = """
held=$(cat /proc/sys/kernel/random/uuid)
mkfifo /tmp/ask /tmp/answer
while read -r command < /tmp/ask; do eval "$command" > /tmp/answer 2>&1; done
"""
ASK = "until test -p /tmp/answer; do sleep 0.1; done; echo '{}' > /tmp/ask; cat /tmp/answer"
REQUEST = 'curl -fsS -o /dev/null -H "Authorization: Bearer $TOKEN" https://api.test/{}'


def store_everything(client, archive, value):
    client.secrets.set("TOKEN", value, hosts=["api.test"])
    client.templates.build("built", archive=archive)

    client.volumes.create("kept", size=16)
    writer = Sandbox.create(client=client, volumes={"/data": "kept"})
    writer.run("echo on the volume > /data/file", user="root", check=True)
    writer.delete()

    box = Sandbox.create(client=client, allow=["api.test"], secrets=["TOKEN"])
    process = box.processes.start(SERVER)
    held = box.run(ASK.format("echo $held"), check=True).stdout
    box.run(f"echo before the snapshot > ~/file; {REQUEST.format('before')}", check=True)
    box.snapshot("saved")
    box.run("echo after the snapshot > ~/file", check=True)
    box.suspend()

    # The gateway delivers its records in the background.
    while not any(record.secrets for record in client.audit.records(box.id)):
        time.sleep(0.2)
    audit = [[each.sequence, each.kind, each.host, each.path] for each in client.audit.records()]
    return {"sandbox_id": box.id, "pid": process.pid, "held": held, "audit": audit}


if __name__ == "__main__":
    with Client() as client:
        print(json.dumps(store_everything(client, *sys.argv[1:])))
