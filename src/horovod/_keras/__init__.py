"""What horovod.tensorflow and horovod.keras share. Only the chosen back end's library is ever imported."""
