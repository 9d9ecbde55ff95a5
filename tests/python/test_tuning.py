"""Loading a tuning file. What its entries do to GPU calls is tested in C."""

import pytest

import tilefish


def test_a_file_loads_until_it_is_damaged(tmp_path):
    path = tmp_path / "my.tuning"
    path.write_text("tilefish-tuning 1\nGPU | attention batch=1 | name\n")
    tilefish.load_tuning(path)
    tilefish.load_tuning(None)
    path.write_text("tilefish-tuning 1\nGPU | attention batch=1\n")
    with pytest.raises(ValueError, match=r"my\.tuning:2: the variant is missing"):
        tilefish.load_tuning(str(path))


@pytest.mark.parametrize(("path", "text"), [("no/such", "cannot read"), ("a\0b", "null byte")])
def test_a_bad_path_is_refused(path, text):
    with pytest.raises(ValueError, match=text):
        tilefish.load_tuning(path)
