from caisson_lib.service import run_service
from caisson_netgw.main import running

run_service("netgw", running)
