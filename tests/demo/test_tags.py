import pytest

from loragraft import AdapterError, demo
from loragraft.cli.tags import read_prompt
from loragraft.prompts.tags import split_prompt


def test_plain_tags_of_one_file_add_up_however_it_is_spelled():
    prompt = "<lora:glow:0.25><lora:gold><lora:glow.safetensors:0.5><lora:glow:2:dyn=4> a cat"
    text, tags, files = read_prompt(prompt, [demo.ADAPTERS])
    assert text == "a cat"
    strengths = [(files[tag.name], tag.sides[0].at(0, 4)) for tag in tags]
    assert strengths == [(demo.LOKR, 0.75), (demo.LORA, 1), (demo.LOKR, 2)]


@pytest.mark.parametrize("fields", ["much", "nan", "inf", "1:2", "te=much", "1:start=3", "nan@0,1@1"])
def test_what_is_no_strength_is_refused_before_a_model_loads(fields):
    with pytest.raises(AdapterError, match=f"<lora:glow:{fields}>"):
        read_prompt(f"a cat <lora:glow:{fields}>", [demo.ADAPTERS])


def test_a_drive_letter_is_part_of_the_name():
    _, tags = split_prompt(r"<lora:C:\my loras\a.safetensors:0.8> <lora:c:0.5> <lyco:d:/a>")
    found = [(tag.name, tag.sides[0].at(0, 4)) for tag in tags]
    assert found == [(r"C:\my loras\a.safetensors", 0.8), ("c", 0.5), ("d:/a", 1)]
