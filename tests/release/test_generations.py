"""A running TPU keeps its generation through an upgrade. With another, its supervised jobs are stopped."""

from pathlib import Path

import pytest
import yaml

from tests.release.generations import generations

RECORDED = yaml.safe_load(Path(__file__).with_name("generations.yaml").read_text())


@pytest.mark.parametrize("source", RECORDED)
def test_a_ready_tpu_has_the_generation_that_the_release_gave_it(source):
    assert generations(source) == RECORDED[source]
