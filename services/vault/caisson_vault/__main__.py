from caisson_lib.base.startup import frozen_imports

with frozen_imports():
    from caisson_lib.service.process import run_service
    from caisson_vault.main import running

run_service("vault", running)
