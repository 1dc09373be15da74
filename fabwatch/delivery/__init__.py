"""Which receiver hears of what, and getting it there."""
