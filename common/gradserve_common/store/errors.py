"""How the store fails."""


class BucketDown(Exception):
    """The blob storage did not do what it was asked."""


class BucketFull(BucketDown):
    """The disk has no room."""


class DatabaseDown(Exception):
    """Redis did not do what it was asked."""


class DatabaseFull(DatabaseDown, BucketFull):
    """Redis has no room, on its disk or in its memory."""


class DatabaseUntrusted(DatabaseDown):
    """Redis's certificate is not good. The text names no address, so it may be shown to anyone."""
