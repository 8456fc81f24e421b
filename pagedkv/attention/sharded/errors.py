"""How a sharded call fails."""

from pagedkv.errors import PagedKVError


class RankLostError(PagedKVError):
    """A rank of a sharded call did not deliver its part. The decoder takes no more work."""
