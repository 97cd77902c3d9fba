"""The directory that contains the demo's database and its generated secrets."""

import os
import secrets
from pathlib import Path

BASE_DIRECTORY = Path(__file__).resolve().parent.parent
DATA_DIRECTORY = Path(os.environ.get("SAGAS_DEMO_HOME", BASE_DIRECTORY / ".demo"))


def get_or_create_secret(name: str, byte_count: int) -> str:
    """Return the secret stored in the file `name`, generating it on first use."""
    DATA_DIRECTORY.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = DATA_DIRECTORY / name
    if not path.exists():
        path.write_text(secrets.token_hex(byte_count))
    return path.read_text()
