"""The examples run as their headers say, and fail when they should."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch


def test_quickstart(script, device):
    done = script("examples/quickstart.py", device)
    assert done.returncode == 0, done.stderr
    assert f"agree with PyTorch on {device}" in done.stdout


def test_block_sparse_attention(script, device):
    done = script("examples/block_sparse_attention.py", device)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("58 of 256 blocks")  # 1 + 2 + 3, then 4 in each of 13 rows
    assert f"agrees with PyTorch on {device}" in done.stdout


@pytest.fixture
def run_c(root, tmp_path):
    """Builds a C source as an example, and runs it."""
    import tilefish

    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    folders = [root / "build", Path(tilefish._native.__file__).parent]
    library = next((path for f in folders for path in f.glob("libtilefish.so*")), None)
    if library is None:
        pytest.skip("libtilefish.so is neither in build/ nor in the package")
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{root}/include", f"-I{root}/examples"]
    link = [library, f"-Wl,-rpath,{library.parent}", "-lm", "-ldl"]

    def run(source):
        program = tmp_path / source.stem
        subprocess.run(["cc", *flags, source, *link, "-o", program], check=True)
        return subprocess.run([program], capture_output=True, text=True)

    return run


@pytest.mark.parametrize("name", ["attention", "decoder"])
def test_c_example(root, run_c, name):
    done = run_c(root / f"examples/{name}.c")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(": correct\n")


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (".q_out = q,", ".q_out = q, .interleaved = 1,"),
        (".causal = 1", ".causal = 0"),
        ("step->slots[token] = -1", "step->slots[token] = 3"),
    ],
)
def test_the_decoder_notices_a_mistake(root, run_c, tmp_path, right, wrong):
    source = tmp_path / "mistaken.c"
    source.write_text((root / "examples/decoder.c").read_text().replace(right, wrong))
    done = run_c(source)
    assert done.returncode == 1 and done.stdout.endswith(": WRONG\n"), done.stdout + done.stderr


@pytest.fixture(scope="session")
def layer_file(script, tmp_path_factory):
    """GPT-2's tensors: from the hub, or without a network from the file in TILEFISH_GPT2_LAYER."""
    pytest.importorskip("safetensors")
    if "TILEFISH_GPT2_LAYER" in os.environ:
        return Path(os.environ["TILEFISH_GPT2_LAYER"])
    pytest.importorskip("transformers")
    from gpt2_layer import MODEL
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded, and TILEFISH_GPT2_LAYER is not set: {error}")
    path = tmp_path_factory.mktemp("gpt2") / "layer.safetensors"
    done = script("examples/gpt2_layer.py", "--device", "cpu", "--save", path)
    assert done.returncode == 0, done.stdout + done.stderr
    return path


def test_gpt2_layer_agrees(script, layer_file, device):
    assert layer_file.stat().st_size < 25e6
    done = script("examples/gpt2_layer.py", "--device", device, "--load", layer_file)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(": agrees") == 3


def test_gpt2_layer_fails_on_disagreement(script, layer_file, tmp_path):
    from safetensors.torch import load_file, save_file

    tensors = load_file(layer_file)
    tensors["mlp_input"] = tensors["mlp_input"] * 300  # the gated product overflows fp16
    assert tensors["mlp_input"].isfinite().all()
    save_file(tensors, tmp_path / "large.safetensors")
    done = script("examples/gpt2_layer.py", "--load", tmp_path / "large.safetensors")
    assert done.returncode == 1
    assert done.stdout.count("DISAGREES") == 1


def test_gpt2_layer_names_a_missing_tensor(script, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"q": torch.zeros(1)}, tmp_path / "partial.safetensors")
    done = script("examples/gpt2_layer.py", "--load", tmp_path / "partial.safetensors")
    assert done.returncode == 1
    assert "has no k, v" in done.stderr
