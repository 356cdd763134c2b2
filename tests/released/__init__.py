"""What version 0.1.0 stored. `write.py` made it, from made-up data."""

import shutil
from pathlib import Path


def unpack(folder):
    shutil.unpack_archive(Path(__file__).with_name("saved.zip"), folder)
    return folder
