"""Coverage-guided fuzzing of a reader. Needs `pip install atheris`; keep what it finds in test_readers.py.

python -m tests.fuzz folder|archive|dataset SECONDS
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["adapter_hub", "zipfile", "tarfile"], enable_loader_override=False):
    from tests.support import readers

reader = getattr(readers, sys.argv[1])
corpus = tempfile.mkdtemp()
for index, seed in enumerate(readers.SEEDS[reader]):
    Path(corpus, str(index)).write_bytes(seed)
limits = [f"-max_total_time={int(sys.argv[2])}", "-timeout=20", f"-artifact_prefix={corpus}/"]
atheris.Setup([sys.argv[0], corpus, *limits], reader)
atheris.Fuzz()
