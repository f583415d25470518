"""Jobs, the slots that take them, and the figures on both."""
