"""A request's level says who may stand in for a rank that has not made it."""

STRICT = 0  # nobody: it fails beside a joined rank
PLAIN = 1  # a joined rank
BUCKET = 2  # from here on, a rank that waits at any higher level
PASS = 3
STEP = 4
JOIN = 5

SOFT = (BUCKET, PASS)  # withdrawn when every rank is blocked and nothing matches


def least_to_stand_in(level: int) -> int:
    """The level at which a rank must wait for a request of `level` to go on without it."""
    return level + 1 if level >= BUCKET else JOIN
