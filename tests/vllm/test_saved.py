"""vLLM serves what `save_pretrained` writes, with the results of the model that was saved."""

import re

import pytest
import small_models
import torch
import transformers
from engines import BF16, FP16, forked, gap_to, generate, logged, prompts, start


def save_and_serve(folder, architecture, format, options, dtype):
    from tilefish.transformers import TilefishConfig  # in the fork, since the import hooks loading

    dense, _ = small_models.write(folder, architecture)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        dense, dtype=getattr(torch, dtype), quantization_config=TilefishConfig(format, **options)
    )
    model.save_pretrained(folder / "saved")
    return gap_to(model, generate(start(folder / "saved", dtype=dtype), prompts()))


@pytest.mark.parametrize(
    "architecture, format, options, dialect",
    [
        ("qwen3_moe", "nvfp4", {}, "ModelOpt NVFP4"),
        ("qwen3_moe", "mxfp4", {}, "compressed-tensors MXFP4"),
        ("qwen3_moe", "int4", {"group_size": 32, "zero_points": True}, "compressed-tensors INT4"),
        ("llama4_text", "nvfp4", {}, "ModelOpt NVFP4"),
        ("gpt_oss", "mxfp4", {"skip": ["*self_attn"]}, "gpt-oss MXFP4"),
    ],
)
def test_a_model_quantised_while_loading(tmp_path, capfd, architecture, format, options, dialect):
    dtype = "bfloat16" if architecture == "gpt_oss" else "float16"
    case = tmp_path, architecture, format, options, dtype
    gap = forked(save_and_serve, *case, TILEFISH_VLLM="all")
    print(output := capfd.readouterr().out)
    (line,) = logged(output)
    assert gap < (FP16 if dtype == "float16" else BF16)
    assert re.search(rf"expert layers? \({dialect}\)", line.partition(";")[0])
