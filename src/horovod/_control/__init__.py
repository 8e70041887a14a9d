"""The control plane that launchers and workers share. It imports no framework."""
