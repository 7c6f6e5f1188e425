import pytest

from loragraft import AdapterError
from loragraft.cli import tags


@pytest.mark.parametrize(
    ("prompt", "text", "strengths"),
    [
        ("a cat", "a cat", {}),
        ("a cat <lora:glow:0.8>", "a cat", {"glow": 0.8}),
        ("a<lora:glow>cat <LORA: my style : -1e-1 >", "a cat", {"glow": 1.0, "my style": -0.1}),
        ("<lora:a:0.25><lora:a:0.5> 1 < 2", "1 < 2", {"a": 0.75}),
    ],
)
def test_tags_leave_the_prompt(prompt, text, strengths):
    assert tags.split(prompt) == (text, strengths)


@pytest.mark.parametrize("tag", ["<lora:>", "<lora:a:much>", "<lora:a:nan>", "<lora:a:inf>", "<lora:a:1:2>", "<lora:a"])
def test_a_malformed_tag_is_quoted(tag):
    with pytest.raises(ValueError, match=tag):
        tags.split(f"a cat {tag}")


@pytest.fixture
def folder(tmp_path):
    files = ["v1.5.safetensors", "a/画 風.SAFETENSORS", "a/twin.pt", "b/twin.pt", "peft/adapter_config.json"]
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
        ("peft", "peft"),
    ],
)
def test_a_name_finds_its_file(folder, name, file):
    assert tags.request({name: 0.5}, [folder]) == {folder / file: 0.5}


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("twin", "'a/twin.pt' or 'b/twin.pt'"),
        ("v1.6", "did you mean 'v1.5'"),
        ("../outside", "no adapter"),
        ("*", "no"),
    ],
)
def test_a_name_that_is_not_one_listed_adapter_is_refused(folder, name, message):
    with pytest.raises(AdapterError, match=message):
        tags.request({name: 1.0}, [folder])


def test_links_are_followed_but_not_in_circles(folder, tmp_path):
    (start := tmp_path / "start").mkdir()
    (start / "linked").symlink_to(folder)
    (folder / "back").symlink_to(start)
    assert tags.request({"v1.5": 1.0}, [start]) == {start / "linked/v1.5.safetensors": 1.0}
