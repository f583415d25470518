import json
import stat

import httpx
import pytest
from typer.testing import CliRunner

import gradserve
from gradserve.admin import CannotStart
from gradserve.admin.deployment import NotRunning, deployment
from gradserve.cli import app


def keys(folder, *arguments):
    return CliRunner().invoke(app, ["keys", *arguments, "--data-dir", str(folder)], catch_exceptions=False)


def status(client, key):
    headers = {"Authorization": f"Bearer {key}"}
    return httpx.get(f"{client.url}/v1/jobs", headers=headers, timeout=60, trust_env=False).status_code


def test_keys_are_made_before_the_first_start_and_while_it_runs(tmp_path):
    first = keys(tmp_path, "create", "ann")
    assert "`default`" in first.stderr
    with gradserve.local(data_dir=tmp_path, device="cpu", host="0.0.0.0") as client:
        assert client.jobs() == []
        assert stat.S_IMODE((tmp_path / "redis-address.json").stat().st_mode) == 0o600
        ann, bob = first.stdout.strip(), keys(tmp_path, "create", "bob").stdout.strip()
        assert [status(client, key) for key in (ann, bob, "other")] == [200, 200, 401]
        keys(tmp_path, "revoke", ann)
        assert status(client, ann) == 401
    assert not (tmp_path / "redis-address.json").exists()
    made = [key for key in json.loads(keys(tmp_path, "list", "--json").stdout) if key["source"] == "created"]
    assert [(key["tenant"], bool(key["revoked_at"])) for key in made] == [("ann", True), ("bob", False)]


def test_a_folder_without_keys_is_not_served_beyond_loopback(tmp_path):
    with pytest.raises(CannotStart, match="gradserve keys create"):
        gradserve.local(data_dir=tmp_path, host="0.0.0.0")


def test_a_mistyped_folder_is_not_made_and_a_stale_address_is_not_used(tmp_path):
    with pytest.raises(NotRunning, match="No gradserve is running"):
        keys(tmp_path / "typo", "list")
    assert not (tmp_path / "typo").exists()
    (tmp_path / "redis-address.json").write_text(json.dumps({"version": 1, "redis_url": f"unix://{tmp_path}/gone"}))
    with pytest.raises(NotRunning), deployment(tmp_path):
        pass
