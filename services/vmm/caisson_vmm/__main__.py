from caisson_lib.service.process import run_service
from caisson_vmm.main import running

run_service("vmm", running)
