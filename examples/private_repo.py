"""Clones a private repository, installs its dependencies and runs its tests.

    caisson secret set GIT_TOKEN --host github.com < token.txt
    python examples/private_repo.py https://github.com/acme/private --test 'python3 -m pytest'

The sandbox holds only a placeholder for the token, and each step can reach only what it needs.
"""

import argparse
import shlex
import sys
from urllib.parse import urlsplit

from caisson import CaissonError, Sandbox


def show(text: str) -> None:
    print(text, end="", flush=True)


def main(url: str, test: str) -> int:
    parts = urlsplit(url)
    with Sandbox.create(allow=[parts.netloc], secrets=["GIT_TOKEN"], lifetime="1h") as box:
        print("The sandbox's GIT_TOKEN is", box.run("echo $GIT_TOKEN").stdout.strip())

        # The gateway swaps the placeholder for the token, in requests to that host alone.
        remote = f'"https://x:$GIT_TOKEN@"{shlex.quote(parts.netloc + parts.path)}'
        box.run(f"git clone --depth 1 {remote} repo", check=True)

        # From here on the repository's own code runs, so it loses the way to the git server.
        box.set_policy(allow=["pypi"])
        box.run("pip install -r requirements.txt", cwd="repo", check=True, on_stdout=show)

        box.set_policy(allow=[])
        result = box.run(test, cwd="repo", timeout="30m", on_stdout=show, on_stderr=show)

    for record in box.client.audit.records(box.id):
        if record.secrets:
            print(f"The token was used for {record.method} {record.host}{record.path}")
    return result.exit_code


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Test a private repository in a sandbox.")
    parser.add_argument("url", help="an https:// URL; the repository needs a requirements.txt")
    parser.add_argument("--test", default="python3 -m unittest", help="the command that tests it")
    arguments = parser.parse_args()
    if not arguments.url.startswith("https://") or "@" in arguments.url:
        parser.error("give an https:// URL with no user or password in it")
    try:
        sys.exit(main(arguments.url, arguments.test))
    except CaissonError as error:
        sys.exit(str(error))
