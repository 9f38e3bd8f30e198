import csv

import pytest

LINE = "10 30 10 20 50 20 50 30 car 1\n"


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "a.txt").write_text(LINE)
    return tmp_path / "a.txt"


@pytest.mark.parametrize(("options", "front_known"), [([], "0"), (["--trust_fronts"], "1")])
def test_convert_dota_to_csv_needs_no_image(ossd, labels, tmp_path, options, front_known):
    result = ossd("convert", labels, f"--output={tmp_path}/out/a.csv", *options)
    assert (result.status, result.out.split(" -> ")[0]) == (0, "1 boxes on 1 images")
    with (tmp_path / "out/a.csv").open() as file:
        assert list(csv.reader(file))[1] == ["a.png", "30.0", "25.0", "40.0", "10.0", "180.0", "car", front_known, "1"]


def test_convert_warns_about_lost_features(ossd, labels, tmp_path):
    result = ossd("convert", labels, f"--output={tmp_path}/out", "--format=dota_task1")
    assert "dota_task1 does not keep: ignored boxes" in result.err


def test_convert_replaces_file_only_with_overwrite(ossd, labels, tmp_path):
    output = tmp_path / "labels.csv"
    output.write_text("mine")
    assert (ossd("convert", labels, f"--output={output}").status, output.read_text()) == (1, "mine")
    assert ossd("convert", labels, f"--output={output}", "--overwrite").status == 0
    assert output.read_text().startswith("image,")


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["a.txt"], "--output=PATH"),
        (["a.txt", "--output=out"], "give --format"),
        (["b.txt", "--output=out.csv"], "no such file"),
        (["a.txt", "--output=out/data.yaml"], "needs the size of the image"),
    ],
)
def test_convert_reports_invalid_arguments_and_writes_nothing(ossd, labels, tmp_path, monkeypatch, arguments, problem):
    monkeypatch.chdir(tmp_path)
    result = ossd("convert", *arguments)
    assert (result.status, result.err.count("\n"), list(tmp_path.iterdir())) == (1, 1, [labels])
    assert problem in result.err
