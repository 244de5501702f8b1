from caisson_lib.service.process import run_service
from caisson_netgw.main import running

run_service("netgw", running)
