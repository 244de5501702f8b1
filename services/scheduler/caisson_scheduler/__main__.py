from caisson_lib.service.process import run_service
from caisson_scheduler.main import running

run_service("scheduler", running)
