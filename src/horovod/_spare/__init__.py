"""The inside of a spare process, which does a script's imports before a restart needs them.

[Note: Spares]
The agent starts a worker's own command early, with ROUNDEL_SPARE set. Python starts as it always does, and is held at
the moment when it would run the script's first line. The spare then runs the imports with which the script begins, in
their order, and waits. When it is called, it takes the new attempt's variables and lets the script run from its first
line, so the script finds those modules loaded.

That is the same as a cold start only if the imports did nothing to the outside, and if all that they read is still as
it was. The spare refuses as soon as either is in doubt, and the agent then starts the worker cold. Each spare is a
process of its own and not a fork, so ranks share no seeds.
"""

from horovod._spare.channel import (
    ACCEPTED,
    ENDED,
    GO,
    GREETING,
    NO_LIBRARY,
    PROBE,
    READY,
    REFUSED,
    STATEMENT,
    TEMPORARY,
)
from horovod._spare.leftovers import open_gpu_of
from horovod._spare.standby import hold_the_script
from horovod._spare.variables import OF_A_PLACE, OF_AN_ATTEMPT
