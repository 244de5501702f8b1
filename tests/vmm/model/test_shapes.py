from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from caisson_lib.base.errors import CaissonError
from caisson_proto.api.v1 import sandbox_pb2
from caisson_scheduler.model.shape import Shape, require_boot
from caisson_vmm.model.shapes import shape_at_start

shapes = st.builds(Shape, st.integers(1, 2), st.integers(1, 2), st.integers(1, 3))


@given(shapes, shapes, st.booleans())
def test_the_vmm_and_the_scheduler_allow_the_same_starts(stored, asked, cold):
    allowed = set()
    with suppress(CaissonError):
        assert Shape.of(shape_at_start(stored.to_proto(), asked.to_proto(), cold)) == asked
        allowed.add("vmm")
    with suppress(CaissonError):
        require_boot("It", stored, asked, cold)
        allowed.add("scheduler")
    grows = asked[:2] == stored[:2] and asked.disk_mib >= stored.disk_mib
    assert allowed == ({"vmm", "scheduler"} if cold or grows else set())


@given(shapes)
def test_a_start_that_names_no_shape_has_the_stored_one(stored):
    assert Shape.of(shape_at_start(stored.to_proto(), sandbox_pb2.Shape(), False)) == stored
