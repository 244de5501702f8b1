"""Checks the vmm's snapshot store for `caisson doctor`, and copies it into a bucket."""

from collections.abc import Iterator

import click

from caisson.cli.output import size_text
from caisson_host.installation import processes
from caisson_host.model.findings import Finding, check
from caisson_lib.base.errors import CaissonError
from caisson_lib.settings import Settings, SettingsError
from caisson_vmm.store.buckets.base import LAYOUT, Bucket
from caisson_vmm.store.buckets.check import check_bucket
from caisson_vmm.store.buckets.folder import FolderBucket
from caisson_vmm.store.buckets.s3 import DOCTOR_HINT
from caisson_vmm.store.gc.marks import last_report
from caisson_vmm.store.manifests import OBJECTS
from caisson_vmm.store.open import local_folder, open_bucket
from caisson_vmm.store.transfer import copy_all


def store_findings(settings: Settings) -> Iterator[Finding]:
    url, folder = settings.store.url, local_folder(settings.home)
    if not url:
        yield Finding("store", "ok", f"{folder}, for this host alone")
        yield from _sweep_findings(open_bucket(settings))
        return
    try:
        problem = check_bucket(open_bucket(settings))
        fix = "Use a service that meets what docs/operating/bucket.md asks."
        yield check("store", not problem, f"{url} can be read and written", f"{url} {problem}", fix)
        yield from _sweep_findings(open_bucket(settings))
    except SettingsError as error:
        fix = f"{error} This command needs them too, and sudo drops them without -E."
        yield Finding("store", "failed", f"{url} was not tried", fix)
    except CaissonError as error:
        fix = f"{error.message.removesuffix(DOCTOR_HINT)}."
        yield Finding("store", "failed", f"{url} cannot be used", fix)
    if any(folder.glob(f"{LAYOUT}/{OBJECTS}/*")):
        fix = "Unless that was done, run `caisson down` and `caisson store copy`. Then remove it."
        yield Finding("local store", "warning", f"{folder} has objects, and is not used", fix)


def _sweep_findings(bucket: Bucket) -> Iterator[Finding]:
    """What the last garbage collection saw, so that nothing need read the whole store."""
    if not (report := last_report(bucket)):
        return
    if report.unreadable:
        found = f"manifests that cannot be read, and keep old garbage: {report.unreadable}"
        yield Finding("store damage", "warning", found, "Run `caisson store verify`.")
    if report.plain_objects:
        found = f"objects that an earlier release left unencrypted: {report.plain_objects}"
        yield Finding("store encryption", "warning", found, "Run `caisson store upgrade`.")
    elif report.plain_bytes:
        found = f"{size_text(report.plain_bytes)} of unencrypted chunks have yet to be collected"
        fix = "Wait, and suspend or delete sandboxes that have run since before `store upgrade`."
        yield Finding("store encryption", "warning", found, fix)


def copy_to_bucket(settings: Settings) -> None:
    url, folder = settings.store.url, local_folder(settings.home)
    if not url:
        raise click.ClickException("Set store.url to the bucket to copy into.")
    if not (folder / LAYOUT).is_dir():
        raise click.ClickException(f"There is no store in {folder}. Check CAISSON_HOME.")
    if processes.find(settings.home, "vmm"):
        raise click.ClickException(
            "Caisson is running, so its store may change. Run `caisson down` first."
        )
    copied = present = damaged = 0
    try:
        for each in copy_all(FolderBucket(folder / LAYOUT), open_bucket(settings)):
            if each.damage:
                damaged += 1
                click.echo(f"Left out {each.object_id}: {each.damage}", err=True)
            elif each.copied:
                copied += 1
                click.echo(f"Copied {each.object_id}", err=True)
            else:
                present += 1
    except CaissonError as error:
        raise click.ClickException(f"{error.message} A new run goes on from here.") from None
    click.echo(f"Objects copied to {url}: {copied}. Already there: {present}.")
    if damaged:
        raise click.ClickException(
            f"Objects left out as damaged: {damaged}. Restore {folder} from a backup and run this "
            "again, or do without them."
        )
