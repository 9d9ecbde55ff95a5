"""The README's snippets work as they are printed."""

import re
import shutil
import subprocess

import pytest
import torch

# What the C snippet takes for granted.
C_FUNCTION = """#include <stdio.h>
void attend(void *q, void *k, void *v, void *out, void *stream, void *scratch,
            size_t scratch_bytes) {"""


def snippet(root, language):
    (code,) = re.findall(f"(?s)```{language}\n(.*?)```", (root / "README.md").read_text("utf-8"))
    return code


def test_the_python_snippet_runs(root, device):
    names = {}
    exec(snippet(root, "python").replace('"cuda"', f'"{device}"'), names)
    assert names["out"].device.type == device
    expected = names["pruned"].double() @ names["x"].double().T
    torch.testing.assert_close(names["out"].double(), expected, rtol=1e-3, atol=1e-3)


def test_the_c_snippet_compiles(root):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    includes, body = snippet(root, "c").split("\n\n", 1)
    flags = ["-std=c11", "-Wall", "-Wextra", "-Werror", f"-I{root / 'include'}", "-fsyntax-only"]
    source = "\n".join([includes, C_FUNCTION, body, "}"])
    done = subprocess.run(["cc", *flags, "-xc", "-"], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
