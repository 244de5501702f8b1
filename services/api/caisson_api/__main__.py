from caisson_api.main import running
from caisson_lib.service.process import run_service

run_service("api", running)
