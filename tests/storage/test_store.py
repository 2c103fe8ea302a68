import pytest

from refine_core import InputError
from refine_core.storage.files import new_file
from refine_core.storage.s3 import S3Store
from refine_core.storage.store import FolderStore, inside


@pytest.mark.parametrize("key", ["../a", "a/../../b", "/etc/a", "a//b", "a/./b"])
def test_a_stored_name_cannot_lead_out_of_its_folder(tmp_path, key):
    with pytest.raises(InputError, match="cannot be a file's name"):
        inside(tmp_path, key)


@pytest.mark.parametrize(
    "location",
    [
        "s3://",
        "s3://ab",
        "s3://Upper/a",
        "s3://a..b/c",
        "s3://abc//a",
        "s3://abc/../a",
        "s3://abc/\udcff",
    ],
)
def test_a_malformed_address_is_refused_before_any_connection(location):
    with pytest.raises(InputError, match="is not an S3 address"):
        S3Store(location)


def test_a_write_is_unseen_until_it_is_whole_and_a_failed_one_leaves_nothing(tmp_path):
    store, name = FolderStore(tmp_path), "n" * 255
    store.write(name, b"old")
    with pytest.raises(OSError, match=name), new_file(tmp_path / name) as file:
        file.write(b"new")
        assert list(store.list("")) == [name]
        raise OSError(28, "No space left on device")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
