import base64
import dataclasses
import html.parser
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

from ossd_jax.evaluation.leakage import compute_image_fingerprint
from ossd_jax.formats.labels.native_csv import write_label_csv
from ossd_jax.inference.weights import load_weights, save_weights
from ossd_jax.records import ImageEntry, LabelSet
from ossd_jax.scenes import CLASS_NAMES, draw_scene

BOX_HEADER = "image,x,y,length,width,angle"


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """Two cars and a bus in a.png, nothing on the hectare of b.png, and detections of them."""
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        Image.new("RGB", (500, 500), "grey").save(f"{name}.png")
    (tmp_path / "images.csv").write_text("image,gsd\na.png,0.2\nb.png,0.2\n")
    label_rows = ["a.png,50,50,40,20,0,car", "a.png,150,50,40,20,90,car", "a.png,300,50,80,20,0,bus"]
    (tmp_path / "labels.csv").write_text("\n".join([f"{BOX_HEADER},class", *label_rows]))
    rows = [
        "photos/a.png,50,50,40,20,180,0.9,car",  # A true positive with a reversed front.
        "photos/b.png,50,50,40,20,0,0.8,car",  # A false positive.
        "photos/a.png,310,50,80,20,0,0.7,car",  # The bus, classified as a car, at IoU 7/9.
        "photos/a.png,150,66,40,20,90,0.6,car",  # IoU 3/7.
        "photos/a.png,400,400,40,20,0,0.05,car",  # A low score, which shows that no threshold has cut the table.
    ]
    (tmp_path / "detections.csv").write_text("\n".join([f"{BOX_HEADER},score,class", *rows]))
    return tmp_path


def run_evaluate(ossd, *arguments):
    result = ossd("evaluate", "--json", *arguments)
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_evaluate_matches_independently_computed_metrics(ossd, data_directory):
    results = run_evaluate(ossd, "--labels=labels.csv", "--detections=detections.csv")
    (model,) = results["models"]
    assert (results["images"], results["vehicles"]) == (2, 3)
    assert model["ap"] == model["ap_50"] == pytest.approx((1 + 2 / 3) / 3)
    assert model["ap_30"] == pytest.approx((1 + 3 / 4 + 3 / 4) / 3)
    assert model["ap_50_95"] == pytest.approx((6 * 5 / 9 + 4 * 1 / 3) / 10)
    assert model["direction_accuracy"] == 0.5
    assert model["at_threshold"]["false_alarms_per_km2"] == pytest.approx(100)
    assert model["at_threshold"]["count_error_mean_absolute"] == 1
    assert [model["paper"][key] for key in ("hits", "false_alarms", "misses")] == [3, 1, 0]
    assert model["paper"]["orientation"]["w_mean"] == pytest.approx(60)
    assert {name: (row["ap"], row["recall_as_any_class"]) for name, row in model["classes"].items()} == {
        "bus": (None, 1),
        "car": (0.5, 0.5),
    }
    assert model["confusion"] == {
        "label_classes": ["bus", "car"],
        "detection_classes": ["car"],
        "counts": [[1, 0], [1, 1], [3, 0]],
    }
    assert {name: (row["vehicles"], row["ap"]) for name, row in model["lengths"].items()} == {
        "6 to 10 m": (2, 0.5),
        "10 m or more": (1, 1),
    }


def test_evaluate_applies_filter_flags(ossd, data_directory):
    def evaluate_with(*flags):
        return run_evaluate(ossd, "--labels=.", "--detections=detections.csv", *flags)["models"][0]

    assert evaluate_with("--min_score=0.75")["ap"] == pytest.approx(1 / 3)
    assert evaluate_with("--iou=0.4")["recall"] == 1
    assert evaluate_with("--classes=bus")["vehicles"] == 1
    assert evaluate_with("--threshold=0.85")["at_threshold"]["count_error_mean"] == -1
    assert evaluate_with("--gsd=0.1")["at_threshold"]["false_alarms_per_km2"] == pytest.approx(400)


def test_detections_on_unlisted_images_are_left_out_and_reported(ossd, data_directory):
    (data_directory / "images.csv").unlink()
    result = ossd("evaluate", "--labels=labels.csv", "--detections=detections.csv")
    assert "labels.csv: 1 images, 3 vehicles\n\nAt the operating threshold" in result.out
    assert re.search(r"detections\.csv +1\.000 +0\.667", result.out)
    assert "left out with their detections: 1 (photos/b.png)" in result.err


def test_detections_of_another_split_do_not_pair_with_an_equal_file_name(ossd, data_directory):
    (data_directory / "two").mkdir()
    (data_directory / "two/images.csv").write_text("image,split\ntrain/1.png,train\ntest/1.png,test")
    (data_directory / "two/labels.csv").write_text(
        f"{BOX_HEADER}\ntrain/1.png,50,50,40,20,0\ntest/1.png,150,50,40,20,0"
    )
    (data_directory / "train.csv").write_text(f"{BOX_HEADER},score\ntrain/1.png,50,50,40,20,0,0.05")
    results = run_evaluate(ossd, "--labels=two", "--detections=train.csv", "--split=test")
    assert results["models"][0]["at_threshold"]["false_alarms"] == 0
    assert "no detection, counted as false negatives: 1 (test/1.png)" in results["notes"][-1]


def test_cut_table_has_precision_and_recall_but_no_ap(ossd, data_directory):
    (data_directory / "cut.csv").write_text("\n".join((data_directory / "detections.csv").read_text().split("\n")[:4]))
    results = run_evaluate(ossd, "--labels=labels.csv", "--detections=cut.csv", "--threshold=0.2", "--report=out")
    (model,) = results["models"]
    assert [model[key] for key in ("ap", "ap_30", "ap_50", "ap_50_95", "class_mean_ap")] == [None] * 5
    assert model["classes"]["car"]["ap"] is model["lengths"]["6 to 10 m"]["ap"] is None
    assert model["cut_at"] == model["at_threshold"]["threshold"] == 0.7
    assert [model["at_threshold"][key] for key in ("precision", "recall", "f1")] == pytest.approx([2 / 3] * 3)
    assert "ossd detect --min_score=0.05" in results["notes"][-1]
    plots = re.findall(r"svg\+xml;base64,([^\"]+)", (data_directory / "out/report.html").read_text())
    assert b"cut.csv, cut by a threshold" in base64.b64decode(plots[0])

    (model,) = run_evaluate(ossd, "--labels=labels.csv", "--detections=cut.csv", "--min_score=0.7")["models"]
    assert model["ap"] == pytest.approx(5 / 9)


def format_corners(x, y, width, height):
    return f"{x} {y} {x + width} {y} {x + width} {y + height} {x} {y + height}"


@pytest.fixture
def dota_directory(tmp_path, monkeypatch):
    """One JPEG with a small vehicle, a large vehicle and a football pitch."""
    monkeypatch.chdir(tmp_path)
    for name in ("dota/images", "dota/labelTxt", "task1"):
        (tmp_path / name).mkdir(parents=True)
    Image.new("RGB", (500, 500), "grey").save("dota/images/P1.v2.jpg")
    lines = [
        "imagesource:GoogleEarth",
        f"{format_corners(10, 10, 20, 40)} small-vehicle 0",
        f"{format_corners(100, 10, 20, 80)} large-vehicle 0",
        f"{format_corners(200, 200, 250, 250)} soccer-ball-field 1",
    ]
    (tmp_path / "dota/labelTxt/P1.v2.txt").write_text("\n".join(lines))
    return tmp_path


@pytest.mark.parametrize(("small_name", "large_name"), [("small_vehicle", "large_vehicle"), ("car", "bus")])
def test_classes_follow_the_dota_protocol(ossd, dota_directory, small_name, large_name):
    rows = [f"P1.v2.jpg,{x},300,40,20,0,0.9,{small_name}" for x in (250, 300, 350)]
    rows += [f"P1.v2.jpg,20,30,40,20,90,0.8,{small_name}", f"P1.v2.jpg,110,50,80,20,90,0.95,{large_name}"]
    (dota_directory / "detections.csv").write_text("\n".join([f"{BOX_HEADER},score,class", *rows]))
    results = run_evaluate(ossd, "--labels=dota", "--detections=detections.csv", "--classes=Small Vehicle")
    assert results["models"][0]["ap"] == 0.25
    assert any("has no class 'Small Vehicle'" in note for note in results["notes"]) == (small_name == "car")


def test_task1_results_are_scored_against_jpegs_without_direction(ossd, dota_directory):
    lines = [f"P1.v2 0.9 {format_corners(10, 10, 20, 40)}", f"P9 0.05 {format_corners(10, 10, 20, 40)}"]
    (dota_directory / "task1/Task1_small-vehicle.txt").write_text("\n".join(lines))
    for path in ("task1", "task1/Task1_small-vehicle.txt"):
        results = run_evaluate(ossd, "--labels=dota", f"--detections={path}")
        (model,) = results["models"]
        assert (model["ap"], model["classes"]["small-vehicle"]["ap"], model["axis_error_median"]) == (0.5, 1, 0)
        assert "direction_accuracy" not in model
        assert any("left out with their detections: 1" in note for note in results["notes"])


def test_ultralytics_predictions_are_scored(ossd, dota_directory):
    corners = list(map(float, format_corners(10, 10, 20, 40).split()))
    prediction = {"image_id": "P1.v2", "category_id": 1, "score": 0.01, "rbox": [20, 30, 20, 40, 0], "poly": corners}
    (dota_directory / "predictions.json").write_text(json.dumps([prediction]))
    assert run_evaluate(ossd, "--labels=dota", "--detections=predictions.json")["models"][0]["ap"] == 0.5


def test_axis_aligned_labels_are_recognized(ossd, data_directory):
    extent = 50 / 2**0.5  # Of a 40 x 10 box at 45 degrees, whose IoU with that square is 0.32.
    label_rows = [f"a.png,{40 * index},50,{extent},{extent},0,0" for index in range(25)]
    detection_rows = [f"a.png,{40 * index},50,40,10,45,0.05" for index in range(25)]
    (data_directory / "labels.csv").write_text("\n".join([f"{BOX_HEADER},front_known", *label_rows]))
    (data_directory / "detections.csv").write_text("\n".join([f"{BOX_HEADER},score", *detection_rows]))
    results = run_evaluate(ossd, "--labels=labels.csv", "--detections=detections.csv")
    assert (results["axis_aligned"], results["models"][0]["ap_50_95"]) == (True, 1)
    results = run_evaluate(ossd, "--labels=labels.csv", "--detections=detections.csv", "--noaxis_aligned")
    assert (results["axis_aligned"], results["models"][0]["ap"]) == (False, 0)


def test_paper_metrics_use_the_detection_with_the_highest_iou(ossd, data_directory):
    rows = ["a.png,60,50,40,20,180,0.9", "a.png,50,50,40,20,0,0.8", "a.png,300,50,80,20,0,0.7"]
    (data_directory / "detections.csv").write_text("\n".join([f"{BOX_HEADER},score", *rows]))
    (model,) = run_evaluate(ossd, "--labels=labels.csv", "--detections=detections.csv")["models"]
    assert model["direction_accuracy"] == 0.5
    assert (model["paper"]["false_alarms"], model["paper"]["orientation"]["correct"]) == (1, 1)


def test_edited_report_is_replaced_only_with_overwrite(ossd, data_directory):
    arguments = ["evaluate", "--labels=labels.csv", "--detections=detections.csv", "--report=out"]
    (data_directory / "out").mkdir()
    (data_directory / "out/report.html").write_text("my notes")
    assert "--overwrite" in ossd(*arguments).err
    assert (data_directory / "out/report.html").read_text() == "my notes"
    assert ossd(*arguments, "--overwrite").status == 0
    assert "Class confusion" in (data_directory / "out/report.html").read_text()


def test_images_with_equal_names_pair_by_directory(ossd, data_directory):
    (data_directory / "two").mkdir()
    (data_directory / "two/labels.csv").write_text(f"{BOX_HEADER}\nx/1.png,50,50,40,20,0\ny/1.png,150,50,40,20,0")
    (data_directory / "good.csv").write_text(
        f"{BOX_HEADER},score\nC:\\y\\1.png,150,50,40,20,0,1\n/data/x/1.png,50,50,40,20,0,1"
    )
    (data_directory / "ambiguous.csv").write_text(f"{BOX_HEADER},score\n1.png,150,50,40,20,0,1")
    assert run_evaluate(ossd, "--labels=two", "--detections=good.csv")["models"][0]["ap"] == 1
    assert "1.png could be x/1.png or y/1.png" in ossd("evaluate", "--labels=two", "--detections=ambiguous.csv").err


class TagParser(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def test_report_page_is_self_contained_and_escapes_names(ossd, data_directory):
    unsafe_name = '_<script>"$\\x$.csv'
    (data_directory / unsafe_name).write_text(f"{BOX_HEADER},score\n")
    (data_directory / "labels.csv").write_text((data_directory / "labels.csv").read_text().replace("bus", "<script>"))
    results = run_evaluate(
        ossd, "--labels=.", "--detections=detections.csv", f"--detections={unsafe_name}", "--report=out"
    )
    assert json.loads((data_directory / "out/report.json").read_text()) == results
    assert [model["f1"] > 0 for model in results["models"]] == [True, False]

    text = (data_directory / "out/report.html").read_text()
    tags = TagParser(text).tags
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert html.escape(unsafe_name, quote=False).replace('"', "&#34;") in text
    sources = {attributes["alt"]: attributes["src"] for tag, attributes in tags if tag == "img"}
    assert all(source.startswith("data:image/") for source in sources.values())
    assert {"Precision and recall at IoU 0.3", "Orientation error histogram"} <= sources.keys()

    # The false positive points to the right, so its red arrowhead is on that side.
    false_positive = np.asarray(
        Image.open(io.BytesIO(base64.b64decode(sources["b.png, score 0.80"].split(",")[1]))), int
    )
    red = false_positive[..., 0] - false_positive[..., 1] > 100
    assert red[:, 67:].sum() > 1.2 * red[:, :67].sum() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "--labels=PATH"),
        (["--labels=missing.csv"], "missing.csv: no such file"),
        (["--labels=.", "--detections=missing.csv"], "missing.csv: No such file"),
        (["--labels=.", "--detections=labels.csv"], "labels.csv: the header has no column named score"),
        (["--labels=.", "--detections=other.csv"], "other.csv: none of its images is labelled"),
        (["--labels=.", "--detections=detections.csv", "--robustness"], "need --weights"),
        (["--labels=.", "--iou=50"], "--iou must be above 0 and at most 1, got 50"),
        (["--labels=.", "--classes=tram"], "choose from bus, car"),
        (["--labels=.", "--split=test"], "no image of the split 'test'"),
        (["--labels=.", "--report=detections.csv"], "--report takes a directory"),
        (["--labels=.", "--dataset=vedai/513"], "vedai has no config '513'"),
        (["--labels=other.csv"], "c.png: no such file; 1 of the 3 labelled images are missing"),
    ],
)
def test_bad_input_gives_one_line(ossd, data_directory, arguments, message):
    (data_directory / "other.csv").write_text(f"{BOX_HEADER},score\nc.png,1,1,4,2,0,1")
    result = ossd("evaluate", *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err


@pytest.fixture
def scene_directory(tmp_path):
    image, labels = draw_scene(3, size=(256, 224))
    assert (~labels.ignore).sum() > 3
    Image.fromarray(image).save(tmp_path / "00000007.png")
    entry = ImageEntry("00000007.png", tmp_path / "00000007.png", 0.2, "00000007")
    write_label_csv(LabelSet([entry], [labels], CLASS_NAMES), tmp_path / "labels.csv")
    return tmp_path


def test_model_scores_equal_those_of_its_detection_table(ossd, scene_directory):
    assert (
        ossd(
            "detect",
            scene_directory / "00000007.png",
            "--gsd=0.2",
            "--min_score=0.05",
            f"--output={scene_directory}/detections.csv",
        ).status
        == 0
    )
    flags = [f"--labels={scene_directory}", "--weights=fast", f"--detections={scene_directory}/detections.csv"]
    model, table = run_evaluate(ossd, *flags, "--robustness", f"--report={scene_directory}/out")["models"]
    assert model["ap"] == pytest.approx(table["ap"], abs=1e-3)
    assert model["ap"] > 0.2
    assert model["at_threshold"]["threshold"] == load_weights("fast").score_threshold
    assert table["at_threshold"]["threshold"] == model["at_threshold"]["threshold"]
    unchanged = {"turn": 0, "gsd": 1, "brightness": 1, "blur": 0}
    for name, value in unchanged.items():
        (row,) = (row for row in model["robustness"]["sweeps"][name] if row["value"] == value)
        assert row["ap"] == pytest.approx(model["ap"], abs=1e-3)
    assert "assumed gsd / true gsd; images: 1" in (scene_directory / "out/report.html").read_text()


def test_vedai_weights_are_rejected_on_images_of_unknown_fold(ossd, scene_directory):
    weights = dataclasses.replace(load_weights("fast"), training={"datasets": ["vedai/512_fold02/1.0.0"]})
    save_weights(weights, scene_directory / "two.safetensors")
    result = ossd("evaluate", f"--labels={scene_directory}", f"--weights={scene_directory}/two.safetensors")
    assert result.status == 1
    assert "--dataset=vedai/512_fold02 --split=test" in result.err


def test_training_images_are_reported_as_leakage(ossd, scene_directory):
    fingerprints = {
        "image_fingerprints": [compute_image_fingerprint(scene_directory / "00000007.png")],
        "validation_image_fingerprints": ["0" * 16],
    }
    save_weights(
        dataclasses.replace(load_weights("fast"), training=fingerprints), scene_directory / "leaky.safetensors"
    )
    results = run_evaluate(ossd, f"--labels={scene_directory}", f"--weights={scene_directory}/leaky.safetensors")
    assert results["models"][0]["leaked_images"] == {"training": 1, "validation": 0}
    assert "images from its training set: 1 (00000007.png)" in results["notes"][-1]


def test_default_detect_output_is_cut_at_the_model_threshold(ossd, scene_directory):
    assert (
        ossd(
            "detect", scene_directory / "00000007.png", "--gsd=0.2", f"--output={scene_directory}/detections.csv"
        ).status
        == 0
    )
    (model,) = run_evaluate(ossd, f"--labels={scene_directory}", f"--detections={scene_directory}/detections.csv")[
        "models"
    ]
    assert model["cut_at"] == pytest.approx(load_weights("fast").score_threshold, abs=1e-5)
    assert model["ap_50_95"] is None
