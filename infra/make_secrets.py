"""Writes the passwords and keys that docker-compose.yml needs: python3 infra/make_secrets.py [FILE]

FILE is .env beside docker-compose.yml unless given. Values that it already holds are kept.
"""

import base64
import secrets
import sys
from pathlib import Path

TOKENS = (
    "POSTGRES_PASSWORD",
    "AIRFLOW_PASSWORD",
    "AIRFLOW_JWT_SECRET",
    "AIRFLOW_SECRET_KEY",
    "MLFLOW_PASSWORD",
    "MLFLOW_SECRET_KEY",
    "SERVE_TOKEN",
)


def write_secrets(file: Path) -> None:
    file.touch(mode=0o600)
    file.chmod(0o600)
    lines = file.read_text().splitlines()
    present = {line.partition("=")[0].strip() for line in lines}
    new = {name: secrets.token_hex(32) for name in TOKENS}
    new["AIRFLOW_FERNET_KEY"] = base64.urlsafe_b64encode(secrets.token_bytes(32)).decode()
    lines += [f"{name}={value}" for name, value in new.items() if name not in present]
    file.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / ".env"
    write_secrets(target)
    print(f"The user is admin. The passwords are AIRFLOW_PASSWORD and MLFLOW_PASSWORD in {target}")
