import dataclasses

import numpy as np
import pytest

from ossd_jax import InputError
from ossd_jax.inference.weights import load_weights
from ossd_jax.training.transfer import transfer_variables


def test_transfer_variables_matches_classes_by_name():
    source = load_weights("fast")
    config = dataclasses.replace(source.config, class_names=("boat", "large_vehicle", "small_vehicle"))
    old, new = (
        variables["params"]["head0"]["kernel"] for variables in (source.variables, transfer_variables(source, config))
    )
    np.testing.assert_array_equal(new[..., [*range(9), 11, 10]], old)
    with pytest.raises(InputError, match=r"model\.heading"):
        transfer_variables(source, dataclasses.replace(config, heading="raw"))
