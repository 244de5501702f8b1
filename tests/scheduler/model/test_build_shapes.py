from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.settings.scheduler import SchedulerSettings
from caisson_proto.scheduler.v1.fleet_pb2 import HeartbeatRequest
from caisson_scheduler.model.build_shapes import build_shapes
from caisson_scheduler.model.shape import Shape

SETTINGS = SchedulerSettings()
SMALL = Shape(1, 256, 1024)


def worker(emulated=False, **capacity):
    return HeartbeatRequest(capacity=capacity, emulated=emulated)


def test_an_emulated_build_has_one_cpu():
    workers = [worker(emulated=True, cpus=8, memory_mib=32768)]
    assert build_shapes(SETTINGS, SMALL, True, workers)[0][:2] == (1, 4096)


def test_a_small_template_is_built_with_memory_of_the_builds_own():
    shapes = build_shapes(SETTINGS, SMALL, True, [worker(cpus=8, memory_mib=32768)])
    assert [each[:2] for each in shapes] == [(2, 4096), (1, 2048), (1, 1024), (1, 512), (1, 256)]


def test_a_small_worker_keeps_half_of_its_memory():
    assert build_shapes(SETTINGS, SMALL, True, [worker(cpus=1, memory_mib=3900)])[0][:2] == (
        1,
        1024,
    )


def test_an_image_alone_is_unpacked_in_the_usual_shape():
    workers = [worker(cpus=8, memory_mib=32768)]
    assert build_shapes(SETTINGS, SMALL, False, workers) == [Shape(1, 512, 4096), SMALL]


@given(st.integers(1, 64), st.integers(128, 1 << 17), st.integers(512, 1 << 18))
def test_steps_never_get_less_than_the_template_has(cpus, memory, worker_memory):
    template = Shape(cpus, memory, 4096)
    shapes = build_shapes(SETTINGS, template, True, [worker(cpus=4, memory_mib=worker_memory)])
    assert shapes[-1] == template and len(set(shapes)) == len(shapes)
    assert all(each.cpus >= cpus for each in shapes)
    sizes = [each.memory_mib for each in shapes]
    assert sizes == sorted(sizes, reverse=True)
