"""Where the benchmarks find public data and pretrained models, and what they say if one is missing."""

import os
from pathlib import Path

DATA = Path(os.environ.get("METATF_DATA", Path(__file__).parents[2] / "shared"))
MODELS = Path(os.environ.get("METATF_MODELS", "models"))

SOURCES = {
    "posteriordb": "unzip posterior_database/data/data/radon_mn.json.zip of "
    "https://github.com/stan-dev/posteriordb (the Stan Developers, BSD-3-Clause)",
    "marginalized-mcmc": "take data/rat_tumors.txt of "
    "https://github.com/lll6924/automatically-marginalized-MCMC (Jinlin Lai, MIT)",
    "extraction-gym": "take the file of that name from below data/ of "
    "https://github.com/egraphs-good/extraction-gym (Max Willsey, MIT)",
    "tensorflow-net": "take graph/InceptionV3.meta of "
    "https://github.com/SciSharp/TensorFlow.NET (Apache-2.0)",
}
"""How to get the files of each folder, with their authors and licences."""


def public_file(name):
    """The path of a public file. If it is missing, it prints how to get it and returns `None`."""
    path = DATA / name
    if path.is_file():
        return path
    print(f"Skipped, since {path} is missing. To get it, {SOURCES[path.parent.name]}.")
    print("Set METATF_DATA to keep such files in another folder.")
    return None


def pretrained_model(name):
    """The folder of a pretrained model. If it is missing, it prints how to make it and returns `None`."""
    if (MODELS / name).is_dir():
        return MODELS / name
    print(f"Skipped, since {MODELS / name} is missing. To download and export it from Hugging Face, run:")
    print(f"  pip install 'transformers<5' && python -m benchmarks.pretrained {MODELS} {name}")
    return None
