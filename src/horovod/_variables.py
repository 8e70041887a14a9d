"""The names of the environment variables that several modules read or set. A user's settings are in _settings.py."""

# A launcher sets these for its workers.
COORDINATOR = "ROUNDEL_COORDINATOR"  # roundel.pth names it too, since that file may import nothing.
SECRET = "ROUNDEL_SECRET"
JOB = "ROUNDEL_JOB"
RANK = "HOROVOD_RANK"
SIZE = "HOROVOD_SIZE"
HOSTNAME = "HOROVOD_HOSTNAME"
ELASTIC = "HOROVOD_ELASTIC"
RESTART_COUNT = "ROUNDEL_RESTART_COUNT"
LAUNCH_ID = "ROUNDEL_LAUNCH_ID"
SPARE = "ROUNDEL_SPARE"  # The process is a spare. See [Note: Spares].
RAY = "ROUNDEL_RAY"  # The driver has a LogReceiver.

# These are read before hvd.init() has read the settings.
LOG_LEVEL = "HOROVOD_LOG_LEVEL"
LOG_HIDE_TIME = "HOROVOD_LOG_HIDE_TIME"
ACCELERATE = "ROUNDEL_ACCELERATE"
LIGHTNING = "ROUNDEL_LIGHTNING"
WATCH = "ROUNDEL_WATCH"
