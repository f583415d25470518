"""Who may ask: keys, and browsers that have signed in."""
