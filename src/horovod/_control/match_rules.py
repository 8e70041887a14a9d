"""How a request may be matched when some ranks have not made it.

[Note: Shadowing]
A rank that waits in one operation can take part in another on the way, with whatever it has to add, as a rank does in
PyTorch's Join. It is then said to shadow that operation. Each operation declares a rule:

- Its priority. One of priority 0 is shadowed only by join(). Any other is shadowed by an operation that `shadows` and
  has a higher priority.
- Whether it is `strict`, and so fails beside a joined rank.
- Whether it is `withdrawable`. When every rank is blocked and nothing matches, such a request is cancelled without an
  error, so that its rank can go on.

A rule is one integer, because it travels with every request. Rules compare by priority.
"""

_STRICT, _WITHDRAWABLE, _SHADOWS = 1, 2, 4
_PRIORITY_SHIFT = 3
_JOIN_PRIORITY = 15


def match_rule(priority: int = 0, *, strict: bool = False, withdrawable: bool = False, shadows: bool = False) -> int:
    return priority << _PRIORITY_SHIFT | strict * _STRICT | withdrawable * _WITHDRAWABLE | shadows * _SHADOWS


PLAIN = match_rule()
STRICT = match_rule(strict=True)
JOIN = match_rule(_JOIN_PRIORITY, shadows=True)


def priority_of(rule: int) -> int:
    return rule >> _PRIORITY_SHIFT


def is_strict(rule: int) -> bool:
    return bool(rule & _STRICT)


def is_withdrawable(rule: int) -> bool:
    return bool(rule & _WITHDRAWABLE)


def shadows_others(rule: int) -> bool:
    return bool(rule & _SHADOWS)


def can_shadow(waiting: int, requested: int) -> bool:
    """Whether a request with the second rule can go on without a rank that waits with the first."""
    least = priority_of(requested) + 1 if priority_of(requested) else _JOIN_PRIORITY
    return shadows_others(waiting) and priority_of(waiting) >= least
