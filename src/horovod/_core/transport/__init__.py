"""Ways to move tensors and round messages between ranks. They know no names."""
