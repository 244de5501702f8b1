from caisson_lib.base.startup import frozen_imports

with frozen_imports():
    from caisson_lib.service.process import run_service
    from caisson_vault.main import own_files, running

run_service("vault", running, own_files)
