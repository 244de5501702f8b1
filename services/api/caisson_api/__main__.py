from caisson_api.main import running
from caisson_lib.service import run_service

run_service("api", running)
