"""Build the page, start a development Postgres unless HELIX_DATABASE_URL names one, and serve the chat."""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from helix_dbos import Helix, HelixError, migrate
from helix_dbos.testing.postgres import development_url

HERE = Path(__file__).parent


def is_stale(made: Path, *sources: Path) -> bool:
    return not made.exists() or any(source.stat().st_mtime > made.stat().st_mtime for source in sources)


def npm(*arguments: str) -> None:
    program = shutil.which("npm") or sys.exit("Building the page needs Node.js, and npm is not on the PATH.")
    print(f"Running npm {' '.join(arguments)}", flush=True)
    if subprocess.run([program, *arguments], cwd=HERE).returncode:
        sys.exit("The page could not be built. The reason is in npm's output above.")


def build_page() -> None:
    lock = HERE / "package-lock.json"
    if is_stale(HERE / "node_modules" / ".package-lock.json", lock):
        npm("ci", "--omit=dev", "--ignore-scripts", "--loglevel=error")
    if is_stale(HERE / "dist" / "main.js", lock, *(HERE / "page").iterdir()):
        shutil.rmtree(HERE / "dist", ignore_errors=True)
        npm("run", "--silent", "build")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    try:
        import uvicorn
        from support_agent import MODEL, create_tables, support
        from web import create_app
    except ModuleNotFoundError as error:
        sys.exit(
            f"The example needs {error.name}. At the top of the clone, run: pip install '.[dev]' fastapi"
        )
    build_page()
    try:
        database_url = os.getenv("HELIX_DATABASE_URL") or development_url()
        migrate(database_url)
    except HelixError as error:
        sys.exit(error.message)
    create_tables(database_url)
    print(f"The model is {MODEL or 'a script. For a real one, set HELIX_MODEL to provider:name'}.")
    print(f"Open http://127.0.0.1:{port}", flush=True)
    uvicorn.run(
        create_app(Helix(database_url, agents=[support])), host="127.0.0.1", port=port, log_level="warning"
    )


if __name__ == "__main__":
    main()
