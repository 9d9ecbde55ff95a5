"""Writes random matrices as each checkpoint dialect stores them, with their values in fp64.

It shares no code with the package: words are packed by shifts, one nibble at a time.
"""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E2M1 = torch.cat([E2M1, -E2M1])


def words(codes, dim, columns=range(8)):
    """Packs eight codes along `dim` into an int32. Nibble i holds `columns[i]`."""
    last = codes.long().movedim(dim, -1)
    eights = torch.nn.functional.pad(last, (0, -last.shape[-1] % 8)).unflatten(-1, (-1, 8))
    packed = sum(eights[..., column] << 4 * i for i, column in enumerate(columns))
    return packed.to(torch.int32).movedim(-1, dim).contiguous()


def pairs(codes):
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)


def _nvfp4(kind, codes, size):
    scales = (torch.rand(*codes.shape[:-1], codes.shape[-1] // 16) * 3 + 1).to(torch.float8_e4m3fn)
    factor = (0.5 + torch.rand(())) * size / 8
    values = E2M1[codes] * scales.double().repeat_interleave(16, -1) * factor.double()
    data, one = pairs(codes), torch.ones(())
    if kind == "modelopt":
        return {"weight": data, "weight_scale": scales, "weight_scale_2": factor}, values
    if kind == "modelopt-stacked":
        data, scales = data.mT.contiguous(), scales.mT.contiguous()
        return {"": data, "_weight_scale": scales, "_weight_scale_2": factor}, values
    divisor = (one / factor).reshape(1)
    return {"weight_packed": data, "weight_scale": scales, "weight_global_scale": divisor}, values


def _mxfp4(kind, codes, size):
    middle = round(torch.tensor(size / 4).log2().item())
    powers = torch.randint(middle - 1, middle + 2, (*codes.shape[:-1], codes.shape[-1] // 32))
    values = E2M1[codes] * 2.0 ** powers.double().repeat_interleave(32, -1)
    data, scales = pairs(codes), (powers + 127).to(torch.uint8)
    if kind == "gpt-oss":
        return {"_blocks": data.unflatten(-1, (-1, 16)), "_scales": scales}, values
    return {"weight_packed": data, "weight_scale": scales}, values


def _int4(kind, codes, size, group, symmetric, dtype, extremes):
    k = codes.shape[-1]
    index = torch.arange(k) // (group or k)
    shape = (*codes.shape[:-1], int(index[-1]) + 1)
    scales = ((0.5 + torch.rand(shape)) * size / 5).to(dtype)
    span = (int(kind == "gptq"), 16) if extremes else (6, 10)
    zeros = torch.full(shape, 8) if symmetric else torch.randint(*span, shape)
    values = (codes - zeros[..., index]) * scales.double()[..., index]
    if kind == "compressed-int4":
        stored = {"weight_packed": words(codes, -1), "weight_scale": scales}
        stored["weight_shape"] = torch.tensor(codes.shape[-2:])
        return stored | ({} if symmetric else {"weight_zero_point": words(zeros, -2)}), values
    stored = {"scales": scales.mT.contiguous()}
    if kind == "awq":
        columns = (0, 2, 4, 6, 1, 3, 5, 7)
        stored["qweight"] = words(codes.mT, -1, columns)
        return stored | {"qzeros": words(zeros.mT, -1, columns)}, values
    stored |= {"qweight": words(codes.mT, -2), "g_idx": index.int()}
    return stored | {"qzeros": words(zeros.mT - int(kind == "gptq"), -1)}, values


def random_layer(
    kind, shape, size=1.0, group=32, symmetric=True, dtype=torch.float16, extremes=False
):
    """A layer's tensors by the ends of their names, and its values, which are about `size`.

    With `extremes`, INT4 takes every code and zero point, and so is not centred on 0.
    """
    codes = torch.randint(0, 16, tuple(shape))
    if kind in ("modelopt", "modelopt-stacked", "compressed-nvfp4"):
        return _nvfp4(kind, codes, size)
    if kind in ("gpt-oss", "compressed-mxfp4"):
        return _mxfp4(kind, codes, size)
    return _int4(
        kind, codes if extremes else codes.clamp(min=1), size, group, symmetric, dtype, extremes
    )


def settings(kind, group=32, symmetric=True):
    """The `quantization_config` that goes with `random_layer`."""
    if kind.startswith("modelopt"):
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    if kind == "gpt-oss":
        return {"quant_method": "mxfp4"}
    if kind == "awq":
        sizes = {"bits": 4, "group_size": group or -1}
        return {"quant_method": "awq", "version": "gemm", "zero_point": True, **sizes}
    if kind.startswith("gptq"):
        sizes = {"bits": 4, "group_size": group or -1, "sym": symmetric, "desc_act": False}
        return {"quant_method": "gptq", "checkpoint_format": kind, **sizes}
    stored, number, strategy, group = {
        "compressed-nvfp4": ("nvfp4-pack-quantized", "float", "tensor_group", 16),
        "compressed-mxfp4": ("mxfp4-pack-quantized", "float", "group", 32),
        "compressed-int4": ("pack-quantized", "int", "group" if group else "channel", group),
    }[kind]
    weights = {"num_bits": 4, "type": number, "strategy": strategy, "group_size": group}
    scheme = {"targets": ["Linear"], "weights": weights | {"symmetric": symmetric}}
    return {"quant_method": "compressed-tensors", "format": stored, "config_groups": {"0": scheme}}
