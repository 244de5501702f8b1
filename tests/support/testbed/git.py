"""A private repository, served by git's own HTTP back end."""

import base64
import secrets
import subprocess

from tests.support.testbed.messages import Response

README = "Only the token opens this.\n"
_ENV = {"PATH": "/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM": "1"}


class GitServer:
    def __init__(self, folder):
        self.token = f"git-{secrets.token_hex(20)}"
        self._root = folder / "git"
        self.publish("repo", {"README": README})

    def git(self, name, *arguments):
        return _git(self._root / name, *arguments).decode().strip()

    def publish(self, name, files, *init_options):
        work = self._root.with_name("git-work") / name
        work.mkdir(parents=True)
        for path, text in files.items():
            (work / path).write_text(text)
        _git(work, "init", "--initial-branch=main", *init_options)
        _git(work, "add", ".")
        _git(work, "-c", "user.name=Test", "-c", "user.email=test@git.test", "commit", "-m", "Add")
        _git(work, "clone", "--bare", ".", self._root / name)

    def read(self, revision):
        return _git(self._root / "repo", "show", revision).decode()

    def api(self, request):
        """Stands in for GitHub's `GET /user`, which only says whose the token is."""
        if request.header("authorization") != f"Bearer {self.token}":
            return Response(status=401)
        return Response(b'{"login": "x"}')

    def __call__(self, request):
        expected = base64.b64encode(f"x:{self.token}".encode()).decode()
        if request.header("authorization") != f"Basic {expected}":
            return Response(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        return self.backend(request)

    def backend(self, request):
        env = {
            "GIT_PROJECT_ROOT": str(self._root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.header("git-protocol"),
            "REMOTE_USER": "x",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path,
            "QUERY_STRING": request.target.partition("?")[2],
            "CONTENT_TYPE": request.header("content-type"),
            "HTTP_CONTENT_ENCODING": request.header("content-encoding"),
        }
        output = _git(self._root, "http-backend", env=env, input=request.body)
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        headers.pop("Content-Length", None)
        return Response([body], int(headers.pop("Status", "200").split()[0]), headers)


def _git(folder, *arguments, env=None, input=b""):
    return subprocess.run(
        ["git", *arguments],
        cwd=folder,
        env=_ENV | (env or {}),
        input=input,
        capture_output=True,
        check=True,
    ).stdout
