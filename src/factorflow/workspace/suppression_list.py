"""The set of deleted users, whose rows every later run leaves out. It holds a keyed digest of each id."""

import hashlib
import re
import secrets
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pyarrow as pa

MAX_TOKEN_BOUNDARIES = 120
"""Limits the search of a line, whose cost is quadratic in the number of tokens."""
REDACTED = "(forgotten)"


@dataclass(frozen=True)
class SuppressionList:
    """Supports `user in suppressed`, and is false when empty."""

    key: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    digests: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.digests)

    def __contains__(self, user: str) -> bool:
        return self.get_digest(user) in self.digests

    def with_users(self, *users: str) -> SuppressionList:
        """Returns a copy that also suppresses `users`."""
        return SuppressionList(self.key, self.digests | set(map(self.get_digest, users)))

    def get_digest(self, user: str) -> str:
        return hashlib.blake2b(user.encode(errors="surrogatepass"), key=self.key, digest_size=16).hexdigest()

    def compute_mask(self, users: pa.Array) -> np.ndarray:
        """Returns a boolean array that is True for each suppressed id in `users`."""
        if not self:
            return np.zeros(len(users), bool)
        return np.array([user in self for user in users.to_pylist()], bool)

    def filter_batch(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Returns `batch` without the rows of suppressed users, and without their ids in its dictionary."""
        users = batch["user"]
        if not (is_suppressed := self.compute_mask(users.dictionary)).any():
            return batch
        batch = batch.filter(~is_suppressed[users.indices.to_numpy()])
        reencoded = batch["user"].dictionary_decode().dictionary_encode()
        return batch.set_column(batch.schema.get_field_index("user"), "user", reencoded)

    def is_mentioned_in(self, line: str) -> bool:
        """Returns whether a run of tokens in `line` is a suppressed id. True if it is too long to search."""
        if not self:
            return False
        boundaries = [0, *(token.end() for token in re.finditer(r"\w+|\W", line))]
        return len(boundaries) > MAX_TOKEN_BOUNDARIES or any(
            line[start:end] in self for start, end in combinations(boundaries, 2)
        )

    def redact(self, message: str) -> str:
        """Replaces each suppressed id that `message` quotes with `REDACTED`."""
        for quote in "\"'":
            for value in message.split(quote)[1:-1]:
                if value in self:
                    message = message.replace(f"{quote}{value}{quote}", REDACTED)
        return message
