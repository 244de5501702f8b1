from tests.support.installation import PATIENCE


def sh(box, command, **options):
    result = box.run(command, timeout=2 * PATIENCE, **options)
    assert result.ok, result.stdout + result.stderr
    return result.stdout.strip()


def with_sandboxs_programs(*options):
    """The start of a `docker run` in which the sandbox's own Python and curl are at hand."""
    return ["docker", "run", "--rm", "-i", "-v", "/usr:/usr:ro", *options, "busybox:musl"]
