import dataclasses
from pathlib import Path

import pytest
from absl import flags

from experiments import configs
from experiments.common.config_inheritance import resolve_config
from experiments.common.config_loading import parse_settings
from ossd_jax.inference.weights import Weights, flatten_tree, load_weights, save_weights
from ossd_jax.models.config import ModelConfig


def parse_arguments(*argv):
    return parse_settings(argv, None, default="fast", flag_values=flags.FlagValues())


@pytest.fixture
def init(tmp_path):
    refiner = ModelConfig(backbone="closeup", widths=(8, 16), depths=(0, 1), gsd=None, input_size=24)
    model = ModelConfig(widths=(4, 4, 8, 8, 8), depths=(0, 0, 0, 0, 1), gsd=0.11, heading="raw")
    variables = {"params": load_weights("fast").variables["params"]["head0"]}
    save_weights(Weights(model, variables, refiner=Weights(refiner, variables)), tmp_path / "init.safetensors")
    return f"--config.init={tmp_path}/init.safetensors", model


def test_finetune_takes_its_networks_from_init(init):
    flag, model = init
    config = resolve_config(parse_arguments("--config=finetune", flag))
    assert ModelConfig.from_dict(config.model.to_dict()) == dataclasses.replace(model, class_names=())
    assert (config.refiner.size, config.refiner.widths, config.refiner.depths) == (24, (8, 16), (0, 1))
    assert config.refiner.steps > 0 and config.augment.crop_size == 192


def test_finetune_overrides_take_precedence_over_init(init):
    overrides = ["--config.model.gsd=0.2", "--config.refiner.steps=0", "--config.model.widths=(1,2,3,4,5)"]
    config = resolve_config(parse_arguments("--config=finetune", init[0], *overrides))
    assert (config.model.gsd, config.refiner.steps, config.model.widths) == (0.2, 0, (1, 2, 3, 4, 5))


@pytest.mark.parametrize("name", ["fast", "teacher"])
def test_default_refiner_architecture_is_replaced_by_that_of_init(init, name):
    config = resolve_config(parse_arguments(f"--config={name}", init[0]))
    assert (config.refiner.size, config.refiner.widths, config.refiner.depths) == (24, (8, 16), (0, 1))
    config = resolve_config(parse_arguments(f"--config={name}", init[0], "--config.refiner.widths=(4,8)"))
    assert config.refiner.widths == (4, 8)


def test_resumed_finetune_keeps_its_stored_network(init):
    stored = resolve_config(parse_arguments("--config=fast")).to_dict()
    config = resolve_config(parse_arguments("--config=finetune", init[0]), stored_settings=stored)
    assert (config.model.widths, config.model.gsd) == (stored["model"]["widths"], stored["model"]["gsd"])
    assert config.refiner.steps == 0


def test_finetune_accurate_has_both_stages_of_accurate():
    config = resolve_config(parse_arguments("--config=finetune_accurate"))
    assert config.model.gsd == load_weights("accurate").config.gsd and config.refiner.steps > 0


def test_config_file_gets_the_defaults_of_missing_keys(tmp_path):
    path = tmp_path / "minimal.py"
    path.write_text(
        "from ml_collections import ConfigDict\n"
        "def get_config():\n"
        "    return ConfigDict({'steps': 7, 'model': {'gsd': 0.1}}).lock()\n"
    )
    config = parse_arguments(f"--config={path}", "--config.data_weights=(1,2)", "--config.refiner.steps=3")
    assert flatten_tree(config.to_dict()).keys() == flatten_tree(parse_arguments().to_dict()).keys()
    assert (config.steps, config.model.gsd, config.data_weights, config.refiner.steps) == (7, 0.1, (1, 2), 3)


def test_no_bundled_config_names_data_outside_the_checkout():
    paths = [path for path in Path(configs.__file__).parent.glob("*.py") if "def get_config" in path.read_text()]
    assert len(paths) > 10
    for path in paths:
        for value in flatten_tree(parse_arguments(f"--config={path}").to_dict()).values():
            assert not str(value).startswith(("/", "~", "..")), path.name
