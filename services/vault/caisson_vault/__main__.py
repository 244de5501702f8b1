from caisson_lib.service.process import run_service
from caisson_vault.main import running

run_service("vault", running)
