"""Loading and saving make the same number of further calls for each further layer or expert."""

import cProfile
import pstats

import pytest

import tilefish
from checkpoints import load
from models import small_model

adapter = pytest.importorskip("tilefish.transformers")
pytestmark = pytest.mark.unpoisoned


def calls(step, *args, **options):
    """Those that the package makes. transformers' own vary with its threads and caches."""
    with cProfile.Profile() as profile:
        step(*args, **options)
    callers = (x for *_, by in pstats.Stats(profile).stats.values() for x in by.items())
    return sum(counts[0] for (file, *_), counts in callers if file.startswith(tilefish.__path__[0]))


@pytest.mark.parametrize(
    "name, size", [("llama", "num_hidden_layers"), ("mixtral", "num_local_experts")]
)
def test_calls_grow_no_faster_than_the_checkpoint(tmp_path, name, size):
    counts = []
    for trial, count in enumerate((2, 2, 5, 8)):  # the first fills caches
        dense, saved = tmp_path / f"dense{trial}", tmp_path / f"saved{trial}"
        small_model(name, **{size: count}).save_pretrained(dense)
        model = load(dense, quantization_config=adapter.TilefishConfig("nvfp4"))
        counts.append([calls(x, saved) for x in (model.save_pretrained, load, tilefish.load_nvfp4)])
    for small, middle, large in zip(*counts[1:], strict=True):
        assert 0 < large - middle < 1.02 * (middle - small)
