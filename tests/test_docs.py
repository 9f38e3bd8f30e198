"""Checks the manual against the code: examples, command lines, links, config keys and the API reference."""

import ast
import importlib
import re
import runpy
import shlex
from pathlib import Path

import pytest
import yaml
from flax.traverse_util import flatten_dict
from markdown_it import MarkdownIt

import ossd_jax
from experiments import cli
from experiments.configs import rotation_full
from experiments.configs.base import base_config
from ossd_jax.formats.labels import write_labels
from ossd_jax.imaging.drawing import save_image
from ossd_jax.records import ImageEntry, LabelSet
from ossd_jax.scenes import CLASS_NAMES, draw_scene
from tests.raster_fixtures import create_utm_transform, write_raster

ROOT = Path(__file__).parents[1]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FLAG_PATTERN = r"(?<![\w-])--([a-z][\w.]*\w)"


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def get_code_blocks(page, language):
    tokens = MarkdownIt().parse(read_page(page))
    return [token.content for token in tokens if token.type == "fence" and token.info == language]


def get_commands(page):
    """Returns the entry point and the text of each `ossd VERB` and `python -m experiments.NAME` line in `page`."""
    script = "\n".join(get_code_blocks(page, "sh")).replace("\\\n", " ")
    lines = [" ".join(shlex.split(line, comments=True)) for line in script.splitlines()]
    matches = [re.search(r"(?:\bossd |-m (?=experiments\.))([\w.]+).*", line) for line in lines]
    return [(match[1], match[0]) for match in matches if match]


def get_accepted_flags(entry_point, capsys):
    """Returns the flag names in the `--help` of `entry_point`, with their `no` forms."""
    with pytest.raises(SystemExit):
        if entry_point in cli.VERBS:
            cli.dispatch_command([entry_point, "--help"])
        else:
            module_name = entry_point + (".__main__" if entry_point == "experiments.benchmark" else "")
            importlib.import_module(module_name).main(["--help"])
    names = set(re.findall(r"^  --(\w+):", capsys.readouterr().out, flags=re.MULTILINE))
    return names | {f"no{name}" for name in names}


def flatten_config(config):
    return flatten_dict(config.to_dict(), sep=".")


def get_anchors(path):
    headings = re.findall(r"^#+ (.+)", path.read_text("utf-8"), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def write_vedai_download(directory, image):
    """Writes a partial VEDAI download with one labelled image in each split of fold 1."""
    directory.mkdir()
    for image_id in ("00000000", "00000001"):
        save_image(image, directory / f"{image_id}_co.png")
    rows = [f"{image_id} 50 50 0 40 60 60 40 45 45 55 55 1 1 0\n" for image_id in ("00000000", "00000001")]
    (directory / "annotation512.txt").write_text("".join(rows))
    (directory / "fold01.txt").write_text("00000000\n")
    (directory / "fold01test.txt").write_text("00000001\n")


@pytest.fixture(scope="module")
def example_inputs(tmp_path_factory):
    """Returns a directory with the files that the examples open, and the variables that they assume."""
    directory = tmp_path_factory.mktemp("examples")
    rgb, labels = draw_scene(0, size=(512, 512), gsd=0.2)
    write_raster(directory / "ortho.tif", rgb, create_utm_transform())
    write_vedai_download(directory / "VEDAI", rgb)
    for name in ("my_site", "val"):
        image_path = directory / name / "scene.png"
        image_path.parent.mkdir()
        save_image(rgb, image_path)
        label_set = LabelSet([ImageEntry("scene.png", image_path, gsd=0.2)], [labels], CLASS_NAMES)
        write_labels(label_set, directory / name / "labels.csv")
    detections = ossd_jax.Detector.load()(rgb, gsd=0.2)
    variables = {"rgb": rgb, "labels": [labels], "detections": [detections], "scores": detections.scores}
    return directory, variables | dict.fromkeys(["a", "b", "boxes"], detections.boxes)


@pytest.mark.parametrize("page", [page for page in PAGES if page != "docs/api.md" and get_code_blocks(page, "python")])
def test_python_examples_run(page, example_inputs, monkeypatch):
    directory, variables = example_inputs
    monkeypatch.chdir(directory)
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(directory / "tfds"))
    namespace = dict(variables)
    for source in get_code_blocks(page, "python"):
        # Rendering the documented 500 scenes would take most of a minute.
        exec(compile(source.replace("scenes=500", "scenes=2"), page, "exec"), namespace)


@pytest.mark.parametrize("page", [page for page in PAGES if get_commands(page)])
def test_commands_use_existing_flags(page, capsys):
    for entry_point, command in get_commands(page):
        accepted_flags = get_accepted_flags(entry_point, capsys)
        if "config" in accepted_flags:
            config = rotation_full.get_config() if entry_point == "experiments.rotation_study" else base_config()
            accepted_flags |= {f"config.{key}" for key in [*flatten_config(config), "key"]}
        assert set(re.findall(FLAG_PATTERN, command)) <= accepted_flags, command
        # A value with an extension is the reader's own file, and any other is a bundled config.
        for config_name in re.findall(r"--config=([a-z]\w+)(?![\w.])", command):
            assert (ROOT / "experiments/configs" / f"{config_name}.py").is_file(), command


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for target in re.findall(r"\]\((?!http)([^)]+)\)", read_page(page)):
        name, _, anchor = target.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists(), target
        assert not anchor or anchor in get_anchors(path), target


def test_config_page_lists_every_detector_key_with_its_default():
    section = read_page("docs/config.md").partition("## Rotation study")[0]
    rows = re.findall(r"^\| `([\w.]+)` \| `([^`]+)` \|", section, flags=re.MULTILINE)
    assert {key: ast.literal_eval(default) for key, default in rows} == flatten_config(base_config())


def test_config_page_lists_every_rotation_study_key():
    section = read_page("docs/config.md").partition("## Rotation study")[2]
    key_cells = re.findall(r"^\| ([^|]+)", section, flags=re.MULTILINE)
    assert set(re.findall(r"`([\w.]+)`", "".join(key_cells))) == set(flatten_config(rotation_full.get_config()))


def test_equation_table_names_existing_code():
    section = read_page("docs/oriented-ssd.md").partition("## Equations")[2].partition("\n## ")[0]
    references = re.findall(r"`([\w.]+)\.(\w+)`", section)
    assert references
    for module_name, name in references:
        assert hasattr(importlib.import_module(f"ossd_jax.{module_name}"), name), f"{module_name}.{name}"


def test_api_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs/generate_api.py"))
    assert read_page("docs/api.md") == generator["generate_api_reference"](), "run `make docs`"


def test_citation_and_changelog_state_the_current_version():
    assert yaml.safe_load(read_page("CITATION.cff"))["version"] == ossd_jax.__version__
    assert f"\n## {ossd_jax.__version__}\n" in read_page("CHANGELOG.md")
