"""Names that all framework modules share."""
