import pytest

from ossd_jax.formats.class_names import normalize_class_name
from ossd_jax.formats.labels import read_labels


@pytest.mark.parametrize("name", ["small-vehicle", "Small Vehicle", " SMALL__VEHICLE ", "smallVehicle"])
def test_normalize_class_name_ignores_case_and_separators(name):
    assert normalize_class_name(name) == "small_vehicle"


def test_read_labels_merges_spellings_and_ignores_classless_boxes(tmp_path):
    rows = "".join(f"a.png,1,2,3,4,5,{name}\n" for name in ("small-vehicle", "bus", "small_vehicle", ""))
    (tmp_path / "a.csv").write_text("image,x,y,length,width,angle,class\n" + rows)
    dataset = read_labels(tmp_path / "a.csv")
    assert dataset.class_names == ("bus", "small-vehicle")
    assert dataset.labels[0].classes[:3].tolist() == [1, 0, 1]
    assert dataset.labels[0].ignore.tolist() == [False, False, False, True]
    assert dataset.classless_boxes == ("a.png",) and "line 5" in dataset.notes[0]
