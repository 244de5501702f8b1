import pytest

from caisson_vmm.model.build_plan import StepContext
from caisson_vmm.model.errors import BuildError


def test_a_template_cannot_have_a_variable_that_no_command_could_start_with():
    assert StepContext({"BIG": "x" * 130_000}).variables
    with pytest.raises(BuildError, match="The variable BIG has 140004 bytes"):
        StepContext({"BIG": "x" * 140_000})
