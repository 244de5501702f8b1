"""What `caisson doctor` says of the store."""

from collections.abc import Iterator

from caisson_host.doctor.requirements import Finding, check
from caisson_lib.base.errors import CaissonError
from caisson_lib.settings import Settings, SettingsError
from caisson_vmm.store.buckets.base import LAYOUT
from caisson_vmm.store.buckets.check import check_bucket
from caisson_vmm.store.buckets.s3 import DOCTOR_HINT
from caisson_vmm.store.manifests import OBJECTS
from caisson_vmm.store.open import local_folder, open_bucket


def store_findings(settings: Settings) -> Iterator[Finding]:
    url, folder = settings.store.url, local_folder(settings.home)
    if not url:
        yield Finding("store", "ok", f"{folder}, for this machine alone")
        return
    try:
        fault = check_bucket(open_bucket(settings))
        fix = "Use a service that meets what docs/operating/bucket.md asks."
        yield check("store", not fault, f"{url} can be read and written", f"{url} {fault}", fix)
    except SettingsError as error:
        fix = f"{error} This command needs them too, and sudo drops them without -E."
        yield Finding("store", "failed", f"{url} was not tried", fix)
    except CaissonError as error:
        fix = f"{error.message.removesuffix(DOCTOR_HINT)}."
        yield Finding("store", "failed", f"{url} cannot be used", fix)
    if any(folder.glob(f"{LAYOUT}/{OBJECTS}/*")):
        fix = "Unless that was done, run `caisson down` and `caisson store copy`. Then remove it."
        yield Finding("local store", "warning", f"{folder} has objects, and is not used", fix)
