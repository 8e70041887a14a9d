"""Going on with an interrupted Model.fit() at the batch after the last commit.

[Note: Continuing a fit]
Keras can begin a fit() at an epoch, but not at a batch, and its data always begins as in a first epoch. So while an
elastic state's model is in fit(), a follower notes how far training and the data have come, and each commit keeps that
position. After a resume or a reset, the next fit() continues it if it plans as many steps and begins with the same
epoch, or with the next one if that epoch was over. A script that shortens the epoch itself plans other steps, so its
fit() is left as it is.
"""

from horovod._keras.fitting.follower import FitFollower, is_continuing
from horovod._keras.fitting.position import Position
