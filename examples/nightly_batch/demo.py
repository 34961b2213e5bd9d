"""A batch labels 2,000 reviews. It is then run again, as it would be after a crash, and bills nothing more.

Run it with `python examples/nightly_batch/demo.py`. It brings its own Postgres, and removes it afterwards.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from helix_dbos import migrate
from helix_dbos.testing.postgres import ThrowawayPostgres


def run_batch(url: str, labels: Path) -> None:
    command = [sys.executable, Path(__file__).with_name("batch.py"), "2027-03-01", labels]
    began = time.monotonic()
    subprocess.run(command, env=os.environ | {"HELIX_DATABASE_URL": url}, check=True)
    print(f"That took {time.monotonic() - began:.0f} s.")


def main() -> None:
    print(f"The model is {os.getenv('HELIX_MODEL') or 'scripted'}.")
    with ThrowawayPostgres() as postgres, TemporaryDirectory() as folder:
        migrate(postgres.url)
        labels = Path(folder, "labels.csv")
        print("1. The night's batch.", flush=True)
        run_batch(postgres.url, labels)
        print("2. The same batch again. The night's cost stays as it was.", flush=True)
        run_batch(postgres.url, labels)
        print("3. The file begins:", *labels.read_text().splitlines()[:4], sep="\n   ")


if __name__ == "__main__":
    main()
