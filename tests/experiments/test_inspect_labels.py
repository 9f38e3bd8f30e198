from PIL import Image

HEADER = "image,x,y,length,width,angle,class\n"


def test_inspect_escapes_names_in_page_and_summary(ossd, tmp_path):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.png")
    (tmp_path / "labels.csv").write_text(f"{HEADER}a.png,50,50,30,10,20,<b>car</b>\n<i>.png,5,5,30,10,0,\x1b[2Jbus\n")
    result = ossd("inspect", tmp_path, f"--output={tmp_path}/page.html", "--strict")
    assert result.status == 1
    assert "problem: missing images: 1 (<i>.png)" in result.out
    assert "\x1b" not in result.out
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;car" in page and "<b>" not in page and "<i>" not in page
    assert (page.count("image/svg+xml"), page.count("image/jpeg")) == (2, 1)


def test_inspect_overwrites_only_its_own_output(ossd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "labels.csv").write_text(HEADER)
    assert [ossd("inspect", ".").status for _ in range(2)] == [0, 0]
    (tmp_path / "inspection.html").write_text("mine")
    assert (ossd("inspect", ".").status, (tmp_path / "inspection.html").read_text()) == (1, "mine")
