"""Browsers that have signed in to the dashboard.

A browser holds two random secrets, from which its key cannot be had. The token is in a cookie, which no script can
read but every port of the host receives. The proof is in the origin's own storage. Neither admits anyone alone.
Redis holds their hashes and the key's id.
"""

import hashlib
import hmac
import json
import secrets
from dataclasses import dataclass, field

from gradserve_common.store.database import Database

VERSION = 2
LIFETIME_SECONDS = 7 * 24 * 3600
MAX_PER_KEY = 100


@dataclass(frozen=True)
class Session:
    """It admits whomever its key does, for as long as the key does."""

    id: str
    key_id: str
    proof_hash: str = field(repr=False)

    def has_proof(self, proof: str) -> bool:
        return hmac.compare_digest(_hash(proof), self.proof_hash)

    def signature_of(self, path: str) -> str:
        """Stands in for the proof at one path, in a link or an image, where a browser can send no header."""
        return hmac.new(self.proof_hash.encode(), path.encode(), "sha256").hexdigest()

    def has_signed(self, path: str, signature: str) -> bool:
        return hmac.compare_digest(self.signature_of(path).encode(), signature.encode())


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def open(self, key_id: str) -> tuple[str, str]:
        """The new session's token and proof."""
        token, proof = secrets.token_urlsafe(32), secrets.token_urlsafe(32)
        record = json.dumps({"version": VERSION, "key_id": key_id, "proof_hash": _hash(proof)})
        await self._database.run("session_open", _hash(token), record, key_id, LIFETIME_SECONDS, MAX_PER_KEY)
        return token, proof

    async def find(self, token: str) -> Session | None:
        """The caller has still to check a proof or a signature."""
        record = json.loads(await self._database.run("session_read", _hash(token)) or "{}")
        if record.get("version") != VERSION:
            return None
        return Session(_hash(token), record["key_id"], record["proof_hash"])

    async def close(self, session: Session) -> None:
        await self._database.run("session_close", session.id)


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
