import fcntl
import os

from gradserve_common.store.buckets import cache_room
from gradserve_common.store.buckets.bucket import file_key


def test_a_file_that_gets_its_name_during_a_walk_is_counted(tmp_path, monkeypatch):
    room, size = cache_room.CacheRoom(tmp_path, bound=8192, min_free_bytes=0), 8192
    first, second = (tmp_path / file_key("ann", "cached", digit * 64) for digit in "01")
    place, remove = room.reserve(first, size, keep=True), cache_room._remove_unless_held

    def finish_the_download_and_remove(path):
        if path == place.path:
            path.rename(first)
        return remove(path)

    monkeypatch.setattr(cache_room, "_remove_unless_held", finish_the_download_and_remove)
    beyond_the_bound = room.reserve(second, size, keep=True)
    assert first.exists()
    assert beyond_the_bound.path is None


def test_a_frozen_holder_of_the_lock_costs_only_the_caching(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_room, "LOCK_SECONDS", 0.05)
    room, path = cache_room.CacheRoom(tmp_path, 2**20, 0), tmp_path / "v1/ann/cached" / ("a" * 64)
    room.tidy()
    with (tmp_path / "v1/.usage").open() as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        room.tidy()
        place = room.reserve(path, 3, keep=True)
    with place.writer, place.reader:
        os.write(place.writer.fileno(), b"abc")
        assert (place.reader.read(), place.path) == (b"abc", None)
    assert not list(path.parent.iterdir())
