import pytest

from loragraft import AdapterError
from loragraft.prompts.names import find_adapter, list_adapters


def find(name, folder):
    return find_adapter(name, {folder: list_adapters(folder)})


@pytest.fixture
def folder(tmp_path):
    files = ["v1.5.safetensors", "a/画 風.SAFETENSORS", "a/twin.pt", "b/twin.pt", "old.pth", "peft/adapter_config.json"]
    for file in [*files, "../outside.safetensors"]:
        (path := tmp_path / "loras" / file).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return tmp_path / "loras"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("v1.5", "v1.5.safetensors"),
        ("v1.5.safetensors", "v1.5.safetensors"),
        ("画 風", "a/画 風.SAFETENSORS"),
        ("b/twin", "b/twin.pt"),
        ("b\\twin", "b/twin.pt"),
        ("old", "old.pth"),
        ("peft", "peft"),
    ],
)
def test_a_name_finds_its_file(folder, name, file):
    assert find(name, folder) == folder / file


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("twin", "'a/twin.pt' or 'b/twin.pt'"),
        ("v1.6", "did you mean 'v1.5'"),
        ("OLD", "did you mean 'old'"),
        ("../outside", "no adapter.*check the name"),
        ("*", "no"),
    ],
)
def test_a_name_that_is_not_one_listed_adapter_is_refused(folder, name, message):
    with pytest.raises(AdapterError, match=message):
        find(name, folder)


def test_links_are_followed_but_not_in_circles(folder, tmp_path):
    (start := tmp_path / "start").mkdir()
    (start / "linked").symlink_to(folder)
    (folder / "back").symlink_to(start)
    assert find("v1.5", start) == start / "linked/v1.5.safetensors"
