"""Every setting of the service and the worker. Each is read from a `GRADSERVE_*` variable."""

import os
import re
from pathlib import Path
from typing import Literal
from urllib.parse import quote, urlsplit

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

MIB, GIB = 2**20, 2**30
# A tenant's name is part of Redis's keys and of paths, so it has none of their separators.
TENANT = re.compile(r"[A-Za-z0-9][\w-]{0,63}", re.ASCII)
KEY_PAIR = re.compile(rf"({TENANT.pattern}):([!-~]+)", re.ASCII)
MISCONFIGURED = 78  # EX_CONFIG: starting the process again would not help


def _default_data_dir() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "gradserve"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GRADSERVE_", env_ignore_empty=True, allow_inf_nan=False)

    redis_url: SecretStr | None = None
    redis_password_file: Path | None = None
    blob_url: str | None = None
    cache_dir: Path | None = None
    cache_bytes: int = Field(default=50 * GIB, ge=0)
    data_dir: Path = Field(default_factory=_default_data_dir)
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"

    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    api_keys: SecretStr | None = None
    api_keys_file: Path | None = None
    metrics_key: SecretStr | None = None
    max_wait_seconds: PositiveFloat = 600
    max_blob_bytes: PositiveInt = 32 * GIB
    max_job_bytes: PositiveInt = 16 * MIB
    max_job_depth: int = Field(default=64, ge=4, le=128)
    max_batches: PositiveInt = 100_000
    max_queued_jobs: PositiveInt = 10_000
    max_tenant_bytes: PositiveInt = 500 * GIB
    max_tenant_cache_bytes: int = Field(default=20 * GIB, ge=0)
    min_free_bytes: int = Field(default=256 * MIB, ge=0)
    keep_seconds: float = Field(default=7 * 24 * 3600, ge=1)

    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    cpu_slots: int = Field(default=1, ge=0)
    threads: PositiveInt | None = None
    memory_mib: PositiveInt | None = None
    scratch_mib: PositiveInt | None = None
    max_run_seconds: PositiveFloat = 3600
    checkpoint_seconds: PositiveFloat = 60
    max_archive_bytes: PositiveInt = 256 * MIB
    max_archive_files: PositiveInt = 10_000
    max_log_bytes: PositiveInt = MIB
    sandbox_idle_seconds: PositiveFloat = 60
    require_confinement: bool = False
    trust_tenants: bool = False
    lease_seconds: float = Field(default=30, ge=1)

    @field_validator("api_keys")
    @classmethod
    def _keys_are_pairs(cls, value: SecretStr | None) -> SecretStr | None:
        _parse_keys(value)
        return value

    @field_validator("redis_url")
    @classmethod
    def _is_redis_url(cls, value: SecretStr | None) -> SecretStr | None:
        if value and not value.get_secret_value().startswith(("redis://", "rediss://", "unix://")):
            raise ValueError("it must start with redis://, rediss:// or unix://")
        try:
            _ = value and urlsplit(value.get_secret_value()).port
        except ValueError:
            raise ValueError("its port is not a number; percent-encode any '/', '?' or '#' in a password") from None
        return value

    @field_validator("blob_url")
    @classmethod
    def _is_blob_url(cls, value: str | None) -> str | None:
        if value and "://" in value and not value.startswith(("file://", "s3://")):
            raise ValueError("it must be a folder, file:///FOLDER or s3://BUCKET/PREFIX")
        if value and value.startswith("file://") and urlsplit(value).netloc not in ("", "localhost"):
            raise ValueError("file:// takes an absolute path, as in file:///data/blobs")
        return value

    @property
    def tenants_by_key(self) -> dict[str, str]:
        return _parse_keys(self.api_keys)

    @property
    def local_host(self) -> str:
        """Where this machine reaches its own service."""
        return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)


class Misconfigured(Exception):
    """This process cannot start as it is set up. The message says what to change."""


def load_settings() -> Settings:
    try:
        settings = Settings()
    except ValidationError as error:
        # Not the error's own text, which would quote a secret.
        faults = (f"GRADSERVE_{str(fault['loc'][0]).upper()}: {fault['msg']}." for fault in error.errors())
        raise Misconfigured(" ".join(faults).replace("Value error, ", "")) from None
    if settings.redis_password_file and settings.redis_url:
        password = _read_secret("redis_password_file", settings.redis_password_file)
        settings.redis_url = SecretStr(_with_password(settings.redis_url.get_secret_value(), password))
    if settings.api_keys_file:
        given = [settings.api_keys.get_secret_value()] if settings.api_keys else []
        pairs = [*given, *_read_secret("api_keys_file", settings.api_keys_file).split()]
        settings.api_keys = SecretStr(",".join(pair.strip(", ") for pair in pairs))
        try:
            _parse_keys(settings.api_keys)
        except ValueError as error:
            raise Misconfigured(f"GRADSERVE_API_KEYS_FILE: {error}.") from None
    return settings


def _read_secret(setting: str, path: Path) -> str:
    try:
        if text := path.read_text(encoding="utf-8-sig", errors="replace").strip():
            return text
        fault = "it is empty"
    except OSError as error:
        fault = str(error.strerror)
    raise Misconfigured(f"GRADSERVE_{setting.upper()}: cannot use {path}: {fault}.")


def _with_password(url: str, password: str) -> str:
    parts = urlsplit(url)
    address = f"{parts.username or ''}:{quote(password, safe='')}@{parts.netloc.rpartition('@')[2]}"
    return parts._replace(netloc=address).geturl()


def _parse_keys(text: SecretStr | None) -> dict[str, str]:
    tenants: dict[str, str] = {}
    for number, pair in enumerate(text.get_secret_value().strip(", ").split(",") if text else (), 1):
        match = KEY_PAIR.fullmatch(pair.strip())
        if match is None:
            raise ValueError(f"entry {number} is not TENANT:KEY, with a tenant of letters, digits, '-' and '_'")
        if tenants.setdefault(match[2], match[1]) != match[1]:
            raise ValueError(f"entry {number} gives one key to two tenants")
    return tenants
