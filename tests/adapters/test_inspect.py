import json
import subprocess
import sys

from loragraft import demo
from loragraft.cli.main import main
from loragraft.files.tensors import TensorReader
from tests.adapters.helpers import hollow_file, noise, pair, save

Q = "transformer.transformer_blocks.0.attn.to_q"


def test_says_what_a_large_file_is_without_torch(tmp_path):
    shapes = {"lora_te1_text_model_encoder_layers_0_mlp_fc1.lokr_w1": (4, 4), "step": ()}
    for index in range(38):
        module = f"lora_unet_single_blocks_{index}_linear1"
        shapes |= {f"{module}.lora_down.weight": (1024, 3072), f"{module}.lora_up.weight": (21504, 1024)}
        shapes[f"{module}.dora_scale"] = (21504, 1)
    script = "import sys; from loragraft.cli.main import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", script, "inspect", str(hollow_file(tmp_path, shapes)), "--json"]
    facts = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert facts["base_model"] == "FLUX.1" and facts["bytes"] > 1.9e9
    assert facts["families"] == {"DoRA": 38, "LoKr": 1} and facts["ranks"] == {"1024": 38}
    assert facts["components"] == {"denoiser": 38, "text_encoder": 1}
    assert [each["key"] for each in facts["skipped"]] == ["step"]


def test_with_a_model_says_what_would_be_hosted_and_reads_no_value(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(TensorReader, "_opened")
    absent = pair(Q.replace(".0.", ".9."), 256, 256)[0]
    command = ["inspect", str(save(tmp_path, pair(Q, 256, 256)[0] | absent)), "--model", str(demo.MODEL)]
    assert main([*command, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [(f"{layer['component']}.{layer['name']}", layer["rank"]) for layer in facts["layers"]] == [(Q, 4)]
    assert {each["key"] for each in facts["skipped"]} == set(absent)
    assert main(command) == 0
    assert "2  no such layer in the model" in capsys.readouterr().out


def test_either_of_two_denoisers_will_do(tmp_path, capsys):
    index = {"_class_name": "WanPipeline"} | {name: ["diffusers", "Model"] for name in ("transformer", "transformer_2")}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    for name in ("transformer", "transformer_2"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text('{"_class_name": "WanTransformer3DModel", "num_layers": 1}')
    path = save(tmp_path, pair("diffusion_model.blocks.0.self_attn.q", 5120, 5120)[0])
    assert main(["inspect", str(path), "--model", str(tmp_path)]) == 0
    assert "1 layers" in capsys.readouterr().out


def test_a_files_text_cannot_steer_the_terminal(tmp_path, capsys):
    path = save(tmp_path, pair(Q)[0] | {"\x1b[2Jkey": noise(1)}, ss_base_model_version="flux\x1b]0;title\x07")
    assert main(["inspect", str(path)]) == 0
    printed = capsys.readouterr().out
    assert "LoRA (1 module)" in printed and r"\x1b[2Jkey" in printed and "\x1b" not in printed


def test_a_bad_file_is_an_error_message(tmp_path, capsys):
    (tmp_path / "empty.safetensors").touch()
    assert main(["inspect", str(tmp_path / "empty.safetensors")]) == 1
    assert "empty.safetensors: the file is empty" in capsys.readouterr().err
