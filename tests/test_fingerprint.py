from ossd_jax.fingerprint import hash_source_files


def test_hash_tracks_modules_at_any_depth_and_ignores_other_files(tmp_path):
    module = tmp_path / "a" / "b" / "network.py"
    module.parent.mkdir(parents=True)
    module.write_text("depth = 1")
    hashes = [hash_source_files(tmp_path)]
    module.with_suffix(".pyc").write_bytes(b"compiled")
    (tmp_path / ".#network.py").symlink_to("missing")
    assert hash_source_files(tmp_path) == hashes[0]
    module = module.rename(tmp_path / "network.py")
    hashes.append(hash_source_files(tmp_path))
    module.write_text("depth = 2")
    hashes.append(hash_source_files(tmp_path))
    assert len(set(hashes)) == 3
