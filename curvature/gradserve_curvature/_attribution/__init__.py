"""Which training samples matter to a query."""
