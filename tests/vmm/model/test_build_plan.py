import pytest

from caisson_vmm.images.programs import BuildError
from caisson_vmm.model.build_plan import Context


def test_a_template_cannot_have_a_variable_that_no_command_could_start_with():
    assert Context({"BIG": "x" * 130_000}).variables
    with pytest.raises(BuildError, match="The variable BIG has 140004 bytes"):
        Context({"BIG": "x" * 140_000})
