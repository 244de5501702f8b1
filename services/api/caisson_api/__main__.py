from caisson_lib.base.startup import frozen_imports

with frozen_imports():
    from caisson_api.main import running
    from caisson_lib.service.process import run_service

run_service("api", running)
