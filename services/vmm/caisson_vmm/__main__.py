from caisson_lib.service import run_service
from caisson_vmm.main import running

run_service("vmm", running)
